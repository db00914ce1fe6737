#include "mul_mat.h"

#include <algorithm>
#include <cmath>

namespace localspec {
namespace {

// Each task prepares SEGMENT columns of the activations, and the main thread does it all if they
// are few. If there are too few tasks, a tile is divided into parts of at least FEW_ROWS rows.
constexpr int SEGMENT = 512, FEW_ACTIVATIONS = 8192, FEW_ROWS = 8;

template <class T>
T* element(const ggml_tensor* t, int64_t i0, int64_t i1, int64_t i2 = 0, int64_t i3 = 0) {
    auto* bytes = static_cast<uint8_t*>(t->data);
    return reinterpret_cast<T*>(bytes + i0 * t->nb[0] + i1 * t->nb[1] + i2 * t->nb[2] +
                                i3 * t->nb[3]);
}

// The input for a row of the result. The experts of one token may share theirs.
const float* input_of(const ggml_tensor* op, int row) {
    const ggml_tensor* input = op->src[1];
    const int above = row / int(op->ne[1]), depth = int(op->ne[2]);
    return element<float>(input, 0, row % int(op->ne[1]) % int(input->ne[1]), above % depth,
                          above / depth);
}

int matrix_of(const ggml_tensor* op, int row) {
    const int above = row / int(op->ne[1]), depth = int(op->ne[2]);
    if (op->op == GGML_OP_MUL_MAT_ID)
        return *element<int32_t>(op->src[2], row % int(op->ne[1]), above);
    return above % depth / (depth / int(op->src[0]->ne[2]));
}

}  // namespace

bool MulMatOp::supports(const ggml_tensor* op) {
    const ggml_tensor* input = op->src[1];
    return op->type == GGML_TYPE_F32 && input->type == GGML_TYPE_F32 &&
           input->nb[0] == sizeof(float);
}

bool MulMatOp::alike(const ggml_tensor* a, const ggml_tensor* b) const {
    if (a->op != b->op || a->src[1] != b->src[1] || a->src[2] != b->src[2]) return false;
    const PackedTensor first(isa_, a->src[0]), second(isa_, b->src[0]);
    const Format &one = *first.format, &other = *second.format;
    return first.count == second.count && one.tile == other.tile && one.step == other.step &&
           one.step_size == other.step_size;
}

void MulMatOp::run(ThreadTeam& team, std::span<ggml_tensor* const> ops, const uint8_t* wanted) {
    weights_.clear();
    formats_.clear();
    for (const ggml_tensor* op : ops) {
        const Format* format = weights_.emplace_back(isa_, op->src[0]).format;
        if (!std::count(formats_.begin(), formats_.end(), format)) formats_.push_back(format);
    }
    sort_rows(ops);
    prepare(team, ops[0]);

    // The bands of all the ops are numbered consecutively.
    int total = 0;
    for (const PackedTensor& weights : weights_) total += weights.bands();
    bands_.clear();
    if (wanted) {
        std::fill_n(static_cast<float*>(ops[0]->data), rows_.size() * ops[0]->ne[0], -INFINITY);
        for (int band = 0; band < total; band++) {
            if (wanted[band]) bands_.push_back(band);
        }
        total = int(bands_.size());
    }
    team.parallel_for((int(groups_.size()) - 1) * total, [&](int index, int) {
        int band = wanted ? bands_[index % total] : index % total, which = 0;
        while (band >= weights_[which].bands()) band -= weights_[which++].bands();
        for (int next = groups_[index / total]; next < groups_[index / total + 1]; next++) {
            const RowTile& tile = tiles_[next];
            weights_[which].format->multiply({
                .matrix = weights_[which].matrix(ops[which]->src[0]->data, tile.matrix),
                .first = band * BAND,
                .activations = activations(weights_[which].format, tile),
                .rows = &rows_[tile.first],
                .height = tile.height,
                .out = static_cast<float*>(ops[which]->data),
            });
        }
    });
}

void MulMatOp::sort_rows(std::span<ggml_tensor* const> ops) {
    const PackedTensor& weights = weights_[0];
    by_matrix_.resize(std::max<size_t>(by_matrix_.size(), weights.count));
    for (int matrix = 0; matrix < weights.count; matrix++) by_matrix_[matrix].clear();
    for (int row = 0; row < ops[0]->ne[1] * ops[0]->ne[2] * ops[0]->ne[3]; row++) {
        if (const int matrix = matrix_of(ops[0], row); matrix >= 0 && matrix < weights.count) {
            by_matrix_[matrix].push_back(row);
            continue;
        }
        // An id of -1 leaves a slot empty.
        for (const ggml_tensor* op : ops) std::fill_n(element<float>(op, 0, row), op->ne[0], 0);
    }

    const Format& format = *weights.format;
    const size_t row_size = size_t(weights.width / format.step) * format.step_size;
    rows_.clear();
    tiles_.clear();
    groups_.clear();
    for (int matrix = 0; matrix < weights.count; matrix++) {
        const int count = int(by_matrix_[matrix].size()),
                  tiles = (count + format.tile - 1) / format.tile;
        for (int tile = 0; tile < tiles; tile++) {
            const int top = count * tile / tiles, first = int(rows_.size()) + top;
            if (!tile || ops[0]->op != GGML_OP_MUL_MAT_ID) groups_.push_back(int(tiles_.size()));
            tiles_.push_back({matrix, first, count * (tile + 1) / tiles - top, first * row_size});
        }
        rows_.insert(rows_.end(), by_matrix_[matrix].begin(), by_matrix_[matrix].end());
    }
    groups_.push_back(int(tiles_.size()));
    prepared_size_ = rows_.size() * row_size;
    activations_.reserve(formats_.size() * prepared_size_);
}

void MulMatOp::prepare(ThreadTeam& team, const ggml_tensor* op) {
    const int width = weights_[0].width, segments = (width + SEGMENT - 1) / SEGMENT;
    const int whole = int(tiles_.size()) * segments;
    if (!whole) return;
    const int parts =
        std::max(1, std::min(team.wanted_tasks() / whole, tiles_[0].height / FEW_ROWS));
    const auto task = [&](int index, int) {
        const RowTile& tile = tiles_[index / parts / segments];
        const int column = index / parts % segments * SEGMENT, part = index % parts;
        for (int r = tile.height * part / parts; r < tile.height * (part + 1) / parts; r++) {
            for (const Format* format : formats_) {
                const size_t steps = size_t(column / format->step) * tile.height + r;
                format->prepare(input_of(op, rows_[tile.first + r]) + column,
                                std::min(SEGMENT, width - column), tile.height,
                                activations(format, tile) + steps * format->step_size);
            }
        }
    };
    if (rows_.size() * width >= FEW_ACTIVATIONS) return team.parallel_for(whole * parts, task);
    for (int index = 0; index < whole * parts; index++) task(index, 0);
}

uint8_t* MulMatOp::activations(const Format* format, const RowTile& tile) {
    const size_t kind = std::find(formats_.begin(), formats_.end(), format) - formats_.begin();
    return activations_.data() + kind * prepared_size_ + tile.offset;
}

}  // namespace localspec
