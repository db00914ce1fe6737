// The layout of packed weights: each output has a vector lane, so that no sum has to cross lanes.
//
// A strip is the outputs of one register tile. Their blocks are interleaved field by field, so that
// one load gives a field of LANES outputs. Fields are 4-byte words but for the `field_size` that a
// format gives, and their bits keep the order that ggml gave them.
//
// Each block is also cut into four parts, and a matrix lies in four planes, one for each part. A
// processor reads four streams faster than one. A LOOPED format has all in the first plane, so that
// a field's offset need not be a constant.
#pragma once

#include "interface.h"
#include "vectors.h"

namespace localspec {
namespace {

constexpr int STRIP = PANELS * LANES, PLANES = 4;

// The offset in a block at which a plane's part begins: a field's start, near an even share.
template <class Type>
consteval int cut(int plane) {
    if (Type::LOOPED) return Type::SIZE;
    int offset = 0;
    while (offset + 2 < Type::SIZE * plane / PLANES || (plane == PLANES && offset < Type::SIZE)) {
        offset += Type::field_size(offset);
    }
    return offset;
}

// The addresses of one strip's blocks, at one position along the matrix's width.
template <class Type>
struct Strip {
    static constexpr int CUTS[] = {0, cut<Type>(1), cut<Type>(2), cut<Type>(3), Type::SIZE};
    static constexpr int bytes(int plane) { return (CUTS[plane + 1] - CUTS[plane]) * STRIP; }

    uint8_t* parts[PLANES];

    INLINE Strip(const Packed& matrix, int output, int block) {
        const size_t blocks = matrix.width / Type::SPAN, before = output / STRIP * blocks + block;
        UNROLL for (int plane = 0; plane < PLANES; plane++) {
            parts[plane] =
                matrix.data + CUTS[plane] * blocks * matrix.padded + before * bytes(plane);
        }
    }

    INLINE void advance() {
        UNROLL for (int plane = 0; plane < PLANES; plane++) parts[plane] += bytes(plane);
    }

    // The field at this offset of ggml's block, for an output within the strip.
    INLINE uint8_t* field(int offset, int size, int output) const {
        if constexpr (Type::LOOPED) return parts[0] + offset * STRIP + output * size;
        const int plane = (offset >= CUTS[1]) + (offset >= CUTS[2]) + (offset >= CUTS[3]);
        return parts[plane] + (offset - CUTS[plane]) * STRIP + output * size;
    }
};

// Reads the fields of one vector's worth of a strip.
template <class Type>
struct Panel {
    const Strip<Type>& strip;
    int index;
    // The step's four vectors of indices, if the format has to put those together.
    const U* joined = nullptr;

    INLINE U word(int offset) const { return load<U>(strip.field(offset, 4, index * LANES)); }
    // The table's entry for the BITS bits that start at a byte of a word.
    template <int BITS>
    INLINE U entry(const uint32_t* table, int offset, int byte) const {
        return gather<BITS>(table, strip.field(offset, 4, index * LANES) + byte);
    }
    INLINE U joined_entry(const uint32_t* table, int which) const {
        return gather<16>(table, reinterpret_cast<const uint8_t*>(joined + which));
    }
    INLINE F half(int offset) const { return halves(strip.field(offset, 2, index * LANES)); }
    INLINE U unsigned_short(int offset) const {
        return widened<uint16_t>(strip.field(offset, 2, index * LANES));
    }
    INLINE U signed_byte(int offset) const {
        return widened<int8_t>(strip.field(offset, 1, index * LANES));
    }
};

// Calls `copy(offset in the block, packed field, size)` for each of an output's fields.
template <class Type, int OFFSET = 0, class Copy>
INLINE void for_fields(const Strip<Type>& strip, int output, Copy copy) {
    if constexpr (OFFSET < Type::SIZE) {
        constexpr int SIZE = Type::field_size(OFFSET);
        uint8_t* const field = strip.field(OFFSET, SIZE, output % STRIP);
        if constexpr (OFFSET < Type::ZIPPED) {
            copy(OFFSET - OFFSET % 32 / 2, field, 2);
            copy(OFFSET - OFFSET % 32 / 2 + 16, field + 2, 2);
        } else {
            copy(OFFSET, field, SIZE);
        }
        for_fields<Type, OFFSET + SIZE>(strip, output, copy);
    }
}

template <class Type>
void pack(const Packed& matrix, int first, const uint8_t* plain) {
    static constexpr uint8_t PADDING[Type::SIZE] = {};
    const int blocks = matrix.width / Type::SPAN, outputs = matrix.outputs;
    for (int top = first; top < first + BAND; top += STRIP) {
        Strip<Type> strip(matrix, top, 0);
        for (int block = 0; block < blocks; block++, strip.advance()) {
            for (int lane = 0; lane < STRIP; lane++) {
                const size_t row = top + lane;
                const uint8_t* from =
                    top + lane < outputs ? plain + (row * blocks + block) * Type::SIZE : PADDING;
                for_fields(strip, lane, [&](int offset, uint8_t* field, int size) {
                    memcpy(field, from + offset, size);
                });
            }
        }
    }
}

template <class Type>
void unpack(const Packed& matrix, int first, uint8_t* rows) {
    const int blocks = matrix.width / Type::SPAN, outputs = matrix.outputs;
    for (int top = first; top < first + BAND; top += STRIP) {
        Strip<Type> strip(matrix, top, 0);
        for (int block = 0; block < blocks; block++, strip.advance()) {
            for (int lane = 0; lane < STRIP && top + lane < outputs; lane++) {
                uint8_t* to = rows + (size_t(top - first + lane) * blocks + block) * Type::SIZE;
                for_fields(strip, lane, [&](int offset, uint8_t* field, int size) {
                    memcpy(to + offset, field, size);
                });
            }
        }
    }
}

}  // namespace
}  // namespace localspec
