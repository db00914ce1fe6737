#include "packed_tensor.h"

#include <algorithm>
#include <cstring>

namespace localspec {

PackedTensor::PackedTensor(const InstructionSet& isa, const ggml_tensor* tensor) {
    const int64_t* shape = tensor->ne;
    if (shape[3] != 1 || std::max(shape[0], shape[1] * shape[2]) > 1 << 30) return;
    width = int(shape[0]), outputs = int(shape[1]), count = int(shape[2]);
    for (int i = 0; i < isa.format_count; i++) {
        const Format& known = isa.formats[i];
        if (known.type == tensor->type && width % known.span == 0) format = &known;
    }
}

void PackedTensor::pack(ThreadTeam& team, const uint8_t* plain, void* packed) const {
    team.parallel_for(count * bands(), [&](int task, int) {
        const int index = task / bands();
        format->pack(matrix(packed, index), task % bands() * BAND,
                     plain + size_t(index) * outputs * row_size());
    });
}

void PackedTensor::unpack(ThreadTeam& team, void* packed, size_t start, size_t size,
                          uint8_t* plain) const {
    // ggml copies whole tensors, so a part of one need not be quick.
    std::vector<uint8_t> whole(size < plain_size() ? plain_size() : 0);
    uint8_t* const rows = whole.empty() ? plain : whole.data();
    team.parallel_for(count * bands(), [&](int task, int) {
        const int index = task / bands(), first = task % bands() * BAND;
        format->unpack(matrix(packed, index), first,
                       rows + (size_t(index) * outputs + first) * row_size());
    });
    if (!whole.empty()) memcpy(plain, rows + start, size);
}

}  // namespace localspec
