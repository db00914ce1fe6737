#include "flash_attn.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "tensor_rows.h"

namespace localspec {
namespace {

enum Parameter { SCALE, ALIBI, CAP };
// Splitting the cells takes three more barriers, which pays only in a long context.
constexpr int LONG_CONTEXT = 1024, MIN_SPLIT_CELLS = 256, USUAL_SPLITS = 8;
// With this many queries, reading the cells is a small part of the work.
constexpr int MANY_QUERIES = 12;

float parameter(const ggml_tensor* op, Parameter which) {
    return std::bit_cast<float>(op->op_params[which]);
}

int ceil_div(int a, int b) { return (a + b - 1) / b; }

float from_half(uint16_t half) {
    if (half == FlashAttnOp::MASKED) return -INFINITY;
    const float size = std::bit_cast<float>(uint32_t(half & 0x7fff) << 13) * 0x1p112f;
    return half >> 15 ? -size : size;
}

bool is_cache(const ggml_tensor* t) {
    const bool dense = t->nb[0] == (t->type == GGML_TYPE_F16 ? 2 : 34);
    return (t->type == GGML_TYPE_F16 || t->type == GGML_TYPE_Q8_0) && dense &&
           t->ne[0] % HEAD_MULTIPLE == 0;
}

KVView cache_of(const ggml_tensor* op, FlashAttnOp::Source which, int head, int slice) {
    const ggml_tensor* t = op->src[which];
    const int64_t stream = slice / (op->src[FlashAttnOp::QUERIES]->ne[3] / t->ne[3]);
    return {row_of<uint8_t>(t, 0, head, stream), t->nb[1], t->nb[2], int(t->ne[0]),
            t->type == GGML_TYPE_Q8_0};
}

int columns_of(const ggml_tensor* op) {
    const ggml_tensor* cell_list = op->src[FlashAttnOp::CELL_LIST];
    return int(cell_list ? cell_list->ne[0] : op->src[FlashAttnOp::KEYS]->ne[1]);
}

// Whether two adjacent rows have at least half of their cells in common. Each query of a tile is
// scored against all of the tile's cells, so the rows of unrelated sequences must not share one.
bool follows_row_before(const ggml_tensor* op, int slice, int row) {
    const ggml_tensor* mask = op->src[FlashAttnOp::MASK];
    const uint16_t *before = row_of<uint16_t>(mask, row - 1, 0, slice % mask->ne[3]),
                   *own = row_of<uint16_t>(mask, row, 0, slice % mask->ne[3]);
    int both = 0, either = 0;
    for (int c = 0, columns = columns_of(op); c < columns; c++) {
        const bool first = before[c] != FlashAttnOp::MASKED, second = own[c] != FlashAttnOp::MASKED;
        both += first & second, either += first | second;
    }
    return 2 * both >= either;
}

// The heads are divided into runs, a tile's queries for one head into parts, and its cells into
// splits.
struct Partition {
    int runs, parts, splits;
};

// Adjacent heads are read fastest together, and each part reads the cells again. So if there are
// too few tasks, the cells of a long context are split, and parts with few queries are made only
// for threads that would be idle.
Partition partition_for(const ThreadTeam& team, int heads, int tiles, int queries, int cells) {
    const int whole = heads * tiles, wanted = team.wanted_tasks();
    int parts = ceil_div(queries, MAX_QUERIES), splits = 1;
    if (cells >= LONG_CONTEXT && whole < wanted &&
        (whole <= team.size() || queries < MANY_QUERIES)) {
        splits = std::min(std::max(wanted / whole, USUAL_SPLITS), cells / MIN_SPLIT_CELLS);
    } else {
        parts = std::max({parts, std::min(queries, team.size() / whole),
                          std::min(queries / MANY_QUERIES, wanted / whole)});
    }
    const int together = std::min(MAX_QUERIES / queries, whole * splits / wanted);
    return {ceil_div(heads, std::clamp(together, 1, MAX_HEADS)), parts, splits};
}

}  // namespace

bool FlashAttnOp::supports(const ggml_tensor* op) {
    const ggml_tensor *queries = op->src[QUERIES], *mask = op->src[MASK];
    return op->type == GGML_TYPE_F32 && queries->type == GGML_TYPE_F32 &&
           queries->nb[0] == sizeof(float) && is_cache(op->src[KEYS]) &&
           is_cache(op->src[VALUES]) && op->src[KEYS]->ne[2] == op->src[VALUES]->ne[2] && mask &&
           mask->type == GGML_TYPE_F16 && mask->ne[2] == 1 && parameter(op, ALIBI) == 0;
}

void FlashAttnOp::run(ThreadTeam& team, const ggml_tensor* op) {
    const ggml_tensor *queries = op->src[QUERIES], *sinks = op->src[SINKS];
    const int heads = int(op->src[KEYS]->ne[2]), group = int(queries->ne[2]) / heads;
    const int height = std::clamp(MAX_QUERIES / group, 1, int(queries->ne[1]));
    const std::vector<QueryTile>& tiles = tiles_of(op, height);
    int cells = 0, size = 0;
    for (const QueryTile& tile : tiles) {
        cells = std::max(cells, int(tile.cells.size()));
        size = std::max(size, tile.height * group);
    }
    const Partition partition = partition_for(team, heads, int(tiles.size()), size, cells);
    const int runs = partition.runs, parts = partition.parts, splits = partition.splits;
    const int together = ceil_div(heads, runs), jobs = runs * int(tiles.size()) * parts;

    const auto describe = [&](const QueryTile& tile, int head, int count, int height,
                              const Query* list, float* peaks) {
        return Attention{cache_of(op, KEYS, head, tile.slice),
                         cache_of(op, VALUES, head, tile.slice),
                         tile.cells.data(),
                         int(tile.cells.size()),
                         tile.shared,
                         list,
                         count,
                         height,
                         splits,
                         parameter(op, SCALE),
                         parameter(op, CAP),
                         peaks};
    };
    const size_t users = splits > 1 ? jobs : team.size();
    scratch_.resize(std::max(scratch_.size(), users));
    size_t needed = 0;
    for (const QueryTile& tile : tiles) {
        const Attention largest =
            describe(tile, 0, together, ceil_div(size, parts), nullptr, nullptr);
        needed = std::max(needed, isa_.attention_scratch(largest));
    }
    for (size_t user = 0; user < users; user++) scratch_[user].reserve(needed);
    std::vector<std::atomic<float>>& last_peaks = last_peaks_[op->src[VALUES]->data];
    if (int(last_peaks.size()) < heads) last_peaks = std::vector<std::atomic<float>>(heads);

    const auto set_up = [&](int index, Job& job) {
        const QueryTile& tile = tiles[index / parts % tiles.size()];
        const int part = index % parts, run = index / parts / int(tiles.size());
        const int top = heads * run / runs, count = heads * (run + 1) / runs - top;
        const int first = tile.height * group * part / parts,
                  end = tile.height * group * (part + 1) / parts;
        Query* next = job.queries;
        for (int head = top; head < top + count; head++) {
            job.peaks[head - top] = last_peaks[head].load(std::memory_order_relaxed);
            for (int q = first; q < end; q++) {
                const int r = q / group, own = head * group + q % group;
                *next++ = {row_of<float>(queries, tile.first + r, own, tile.slice),
                           tile.bias.data() + r * (tile.cells.size() - tile.shared),
                           sinks ? static_cast<float*>(sinks->data)[own] : -INFINITY,
                           row_of<float>(op, own, tile.first + r, tile.slice)};
            }
        }
        job.top = top;
        job.attention = describe(tile, top, count, end - first, job.queries, job.peaks);
    };
    const auto keep_peaks = [&](const Job& job) {
        for (int i = 0; i < job.attention.heads; i++)
            last_peaks[job.top + i].store(job.peaks[i], std::memory_order_relaxed);
    };
    if (splits == 1) {
        return team.parallel_for(jobs, [&](int index, int thread) {
            Job job;
            set_up(index, job);
            if (!job.attention.height) return;
            attend(job.attention, scratch_[thread].data());
            keep_peaks(job);
        });
    }
    jobs_.resize(jobs);
    for (int index = 0; index < jobs; index++) set_up(index, jobs_[index]);
    attend_in_splits(team);
    for (const Job& job : jobs_) keep_peaks(job);
}

void FlashAttnOp::attend(const Attention& a, uint8_t* scratch) const {
    isa_.score(a, scratch, 0);
    for (int query = 0; query < a.heads * a.height; query++) isa_.softmax(a, scratch, query);
    isa_.sum(a, scratch, 0);
    if (isa_.revise(a, scratch)) isa_.sum(a, scratch, 0);
    isa_.finish(a, scratch);
}

void FlashAttnOp::attend_in_splits(ThreadTeam& team) {
    const int jobs = int(jobs_.size()), splits = jobs_[0].attention.splits;
    int queries = 0;
    for (const Job& job : jobs_)
        queries = std::max(queries, job.attention.heads * job.attention.height);
    const auto step = [&](auto function, int job, auto... part) {
        return function(jobs_[job].attention, scratch_[job].data(), part...);
    };
    team.parallel_for(jobs * splits, [&](int i, int) { step(isa_.score, i / splits, i % splits); });
    team.parallel_for(jobs * queries, [&](int i, int) {
        const Attention& a = jobs_[i / queries].attention;
        if (i % queries < a.heads * a.height) step(isa_.softmax, i / queries, i % queries);
    });
    team.parallel_for(jobs * splits, [&](int i, int) { step(isa_.sum, i / splits, i % splits); });
    revised_.clear();
    for (int job = 0; job < jobs; job++) {
        if (step(isa_.revise, job)) revised_.push_back(job);
    }
    team.parallel_for(int(revised_.size()) * splits,
                      [&](int i, int) { step(isa_.sum, revised_[i / splits], i % splits); });
    team.parallel_for(jobs, [&](int job, int) { step(isa_.finish, job); });
}

const std::vector<FlashAttnOp::QueryTile>& FlashAttnOp::tiles_of(const ggml_tensor* op,
                                                                 int height) {
    const ggml_tensor *mask = op->src[MASK], *cell_list = op->src[CELL_LIST];
    for (const View& view : views_) {
        if (view.mask == mask && view.cell_list == cell_list && view.height == height)
            return view.tiles;
    }
    View& view = views_.emplace_back(View{mask, cell_list, height, {}});
    const int rows = int(op->src[QUERIES]->ne[1]);
    for (int slice = 0; slice < op->src[QUERIES]->ne[3]; slice++) {
        for (int start = 0, end = 1; start < rows; start = end++) {
            while (end < rows && follows_row_before(op, slice, end)) end++;
            const int length = end - start, count = ceil_div(length, height);
            for (int tile = 0; tile < count; tile++) {
                const int first = length * tile / count, last = length * (tile + 1) / count;
                view.tiles.push_back(read_mask(op, slice, start + first, last - first));
            }
        }
    }
    return view.tiles;
}

FlashAttnOp::QueryTile FlashAttnOp::read_mask(const ggml_tensor* op, int slice, int first,
                                              int height) {
    const ggml_tensor *mask = op->src[MASK], *cell_list = op->src[CELL_LIST];
    const auto mask_row = [&](int r) {
        return row_of<uint16_t>(mask, first + r, 0, slice % mask->ne[3]);
    };
    const int columns = columns_of(op);
    std::vector<uint16_t> biased(columns), visible(columns);
    for (int r = 0; r < height; r++) {
        const uint16_t* row = mask_row(r);
        for (int c = 0; c < columns; c++) biased[c] |= row[c], visible[c] |= row[c] ^ MASKED;
    }
    QueryTile tile = {slice, first, height, 0, {}, {}};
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
