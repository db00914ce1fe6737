#include "attentions.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace localspec {
namespace {

enum Source { QUERIES, KEYS, VALUES, MASK, SINKS, CELL_LIST };
enum Parameter { SCALE, ALIBI, CAP };
constexpr uint16_t HALF_MASKED = 0xfc00;

float parameter(const ggml_tensor* op, Parameter which) {
    return std::bit_cast<float>(op->op_params[which]);
}

template <class T>
T* row_of(const ggml_tensor* t, int64_t i1, int64_t i2, int64_t i3) {
    auto* bytes = static_cast<uint8_t*>(t->data);
    return reinterpret_cast<T*>(bytes + i1 * t->nb[1] + i2 * t->nb[2] + i3 * t->nb[3]);
}

int ceil_div(int a, int b) { return (a + b - 1) / b; }

float from_half(uint16_t half) {
    if (half == HALF_MASKED) return -INFINITY;
    const float size = std::bit_cast<float>(uint32_t(half & 0x7fff) << 13) * 0x1p112f;
    return half >> 15 ? -size : size;
}

bool is_cache(const ggml_tensor* t) {
    const bool dense = t->nb[0] == (t->type == GGML_TYPE_F16 ? 2 : 34);
    return (t->type == GGML_TYPE_F16 || t->type == GGML_TYPE_Q8_0) && dense &&
           t->ne[0] % HEAD_MULTIPLE == 0;
}

Cache cache_of(const ggml_tensor* op, Source which, int head, int slice) {
    const ggml_tensor* t = op->src[which];
    const int64_t stream = slice / (op->src[QUERIES]->ne[3] / t->ne[3]);
    return {row_of<uint8_t>(t, 0, head, stream), t->nb[1], t->nb[2], int(t->ne[0]),
            t->type == GGML_TYPE_Q8_0};
}

}  // namespace

bool Attentions::supports(const ggml_tensor* op) {
    const ggml_tensor *queries = op->src[QUERIES], *mask = op->src[MASK];
    return op->type == GGML_TYPE_F32 && queries->type == GGML_TYPE_F32 &&
           queries->nb[0] == sizeof(float) && is_cache(op->src[KEYS]) &&
           is_cache(op->src[VALUES]) && op->src[KEYS]->ne[2] == op->src[VALUES]->ne[2] && mask &&
           mask->type == GGML_TYPE_F16 && mask->ne[2] == 1 && parameter(op, ALIBI) == 0;
}

void Attentions::run(Team& team, const ggml_tensor* op) {
    const ggml_tensor *queries = op->src[QUERIES], *sinks = op->src[SINKS];
    const int heads = int(op->src[KEYS]->ne[2]), group = int(queries->ne[2]) / heads;
    const int height = std::clamp(MOST_QUERIES / group, 1, int(queries->ne[1]));
    const std::vector<Tile>& tiles = tiles_of(op, height);
    // A task has several heads if their queries are few. It has part of a head's queries if those
    // are too many, or if some threads would have no head.
    const int whole = heads * int(tiles.size()), size = height * group;
    const int parts = std::max(ceil_div(size, MOST_QUERIES), std::min(size, team.size() / whole));
    const int fitting =
        std::clamp(std::min(MOST_QUERIES / size, whole / team.size()), 1, MOST_HEADS);
    const int runs = ceil_div(heads, fitting), together = ceil_div(heads, runs);

    const auto describe = [&](const Tile& tile, int head, int count, int height, const Query* list,
                              float* peaks) {
        return Attention{cache_of(op, KEYS, head, tile.slice),
                         cache_of(op, VALUES, head, tile.slice),
                         tile.cells.data(),
                         int(tile.cells.size()),
                         tile.shared,
                         list,
                         count,
                         height,
                         parameter(op, SCALE),
                         parameter(op, CAP),
                         peaks};
    };
    scratch_.resize(team.size());
    for (const Tile& tile : tiles) {
        const Attention largest =
            describe(tile, 0, together, ceil_div(size, parts), nullptr, nullptr);
        for (Scratch& scratch : scratch_) scratch.reserve(set_.attention_scratch(largest));
    }
    std::vector<std::atomic<float>>& last_peaks = last_peaks_[op->src[VALUES]->data];
    if (int(last_peaks.size()) < heads) last_peaks = std::vector<std::atomic<float>>(heads);

    team.each(runs * int(tiles.size()) * parts, [&](int index, int member) {
        const Tile& tile = tiles[index / parts % tiles.size()];
        const int part = index % parts, run = index / parts / int(tiles.size());
        const int top = heads * run / runs, count = heads * (run + 1) / runs - top;
        const int first = tile.height * group * part / parts,
                  end = tile.height * group * (part + 1) / parts;
        Query list[MOST_QUERIES], *next = list;
        float peaks[MOST_HEADS];
        for (int head = top; head < top + count; head++) {
            peaks[head - top] = last_peaks[head].load(std::memory_order_relaxed);
            for (int q = first; q < end; q++) {
                const int r = q / group, own = head * group + q % group;
                *next++ = {row_of<float>(queries, tile.first + r, own, tile.slice),
                           tile.bias.data() + r * (tile.cells.size() - tile.shared),
                           sinks ? static_cast<float*>(sinks->data)[own] : -INFINITY,
                           row_of<float>(op, own, tile.first + r, tile.slice)};
            }
        }
        if (first == end) return;
        set_.attend(describe(tile, top, count, end - first, list, peaks), scratch_[member].data());
        for (int i = 0; i < count; i++)
            last_peaks[top + i].store(peaks[i], std::memory_order_relaxed);
    });
}

const std::vector<Attentions::Tile>& Attentions::tiles_of(const ggml_tensor* op, int height) {
    const ggml_tensor *mask = op->src[MASK], *cell_list = op->src[CELL_LIST];
    for (const View& view : views_) {
        if (view.mask == mask && view.cell_list == cell_list && view.height == height)
            return view.tiles;
    }
    View& view = views_.emplace_back(View{mask, cell_list, height, {}});
    const int rows = int(op->src[QUERIES]->ne[1]), count = ceil_div(rows, height);
    for (int slice = 0; slice < op->src[QUERIES]->ne[3]; slice++) {
        for (int tile = 0; tile < count; tile++) {
            const int first = rows * tile / count;
            view.tiles.push_back(read_mask(op, slice, first, rows * (tile + 1) / count - first));
        }
    }
    return view.tiles;
}

Attentions::Tile Attentions::read_mask(const ggml_tensor* op, int slice, int first, int height) {
    const ggml_tensor *mask = op->src[MASK], *cell_list = op->src[CELL_LIST];
    const auto mask_row = [&](int r) {
        return row_of<uint16_t>(mask, first + r, 0, slice % mask->ne[3]);
    };
    const int columns = int(cell_list ? cell_list->ne[0] : op->src[KEYS]->ne[1]);
    std::vector<uint16_t> biased(columns), visible(columns);
    for (int r = 0; r < height; r++) {
        const uint16_t* row = mask_row(r);
        for (int c = 0; c < columns; c++) biased[c] |= row[c], visible[c] |= row[c] ^ HALF_MASKED;
    }
    Tile tile = {slice, first, height, 0, {}, {}};
    for (int c = 0; c < columns; c++) {
        if (!biased[c]) tile.cells.push_back(c);
    }
    tile.shared = int(tile.cells.size());
    for (int c = 0; c < columns; c++) {
        if (biased[c] && visible[c]) tile.cells.push_back(c);
    }
    for (int r = 0; r < height; r++) {
        for (size_t i = tile.shared; i < tile.cells.size(); i++) {
            tile.bias.push_back(from_half(mask_row(r)[tile.cells[i]]));
        }
    }
    if (cell_list) {
        for (int32_t& cell : tile.cells) cell = row_of<int32_t>(cell_list, slice, 0, 0)[cell];
    }
    return tile;
}

}  // namespace localspec
