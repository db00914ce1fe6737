// PackedTensor packs and unpacks a weight tensor, which is a stack of matrices such as a layer's
// experts.
#pragma once

#include "../compute/interface.h"
#include "thread_team.h"

namespace localspec {

struct PackedTensor {
    // Null if the tensor is of a type or shape that cannot be packed.
    const Format* format = nullptr;
    int width = 0, outputs = 0, count = 0;

    PackedTensor(const InstructionSet& isa, const ggml_tensor* tensor);

    int bands() const { return (outputs + BAND - 1) / BAND; }
    size_t row_size() const { return size_t(width / format->span) * format->size; }
    size_t packed_size() const { return size_t(count) * bands() * BAND * row_size(); }
    size_t plain_size() const { return size_t(count) * outputs * row_size(); }

    Packed matrix(void* packed, int index) const {
        const int padded = bands() * BAND;
        return {static_cast<uint8_t*>(packed) + size_t(index) * padded * row_size(), width, outputs,
                padded};
    }

    void pack(ThreadTeam& team, const uint8_t* plain, void* packed) const;
    // Writes `size` of the original bytes, from `start` on, to `plain`.
    void unpack(ThreadTeam& team, void* packed, size_t start, size_t size, uint8_t* plain) const;
};

}  // namespace localspec
