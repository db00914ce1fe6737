#include "matrices.h"

#include <algorithm>
#include <cstring>

namespace localspec {

Matrices::Matrices(const InstructionSet& set, const ggml_tensor* tensor) {
    const int64_t* shape = tensor->ne;
    if (shape[3] != 1 || std::max(shape[0], shape[1] * shape[2]) > 1 << 30) return;
    width = int(shape[0]), outputs = int(shape[1]), count = int(shape[2]);
    for (int i = 0; i < set.format_count; i++) {
        const Format& known = set.formats[i];
        if (known.type == tensor->type && width % known.span == 0) format = &known;
    }
}

void Matrices::pack(Team& team, const uint8_t* plain, void* packed) const {
    team.each(count * bands(), [&](int task, int) {
        const int index = task / bands();
        format->pack(matrix(packed, index), task % bands() * BAND,
                     plain + size_t(index) * outputs * row_size());
    });
}

void Matrices::unpack(void* packed, size_t start, size_t size, uint8_t* plain) const {
    std::vector<uint8_t> block(format->size);
    for (size_t at = start; at < start + size;) {
        const int row = int(at / row_size()), column = int(at % row_size() / block.size());
        format->unpack(matrix(packed, row / outputs), row % outputs, column, block.data());
        const size_t skipped = at % block.size();
        const size_t taken = std::min(block.size() - skipped, start + size - at);
        memcpy(plain + (at - start), block.data() + skipped, taken);
        at += taken;
    }
}

}  // namespace localspec
