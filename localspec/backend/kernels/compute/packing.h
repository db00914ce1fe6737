// How weights lie in memory: a lane for each output, so that no sum has to cross lanes.
//
// A strip is the outputs of one register tile. Its blocks are interleaved field by field: the field
// at offset f of a block, n bytes long, lies at `f * STRIP + n * output`. Fields are 4-byte words
// but for the `field_size` that a format gives. The bits keep the order that ggml gave them.
#pragma once

#include "interface.h"
#include "vectors.h"

namespace localspec {
namespace {

constexpr int STRIP = PANELS * LANES;

// Reads the fields of one vector's worth of blocks.
struct Panel {
    const uint8_t* blocks;
    int first;

    INLINE const uint8_t* at(int offset, int size) const { return blocks + offset * STRIP + first * size; }
    INLINE U word(int offset) const { return load<U>(at(offset, 4)); }
    INLINE F half(int offset) const { return halves(at(offset, 2)); }
    template <class T>
    INLINE U narrow(int offset) const { return widened<T>(at(offset, sizeof(T))); }
};

// Calls `copy(offset in the block, offset in the strip, size)` for each of an output's fields.
template <class Type, int OFFSET = 0, class Copy>
INLINE void for_fields(int output, Copy copy) {
    if constexpr (OFFSET < Type::SIZE) {
        constexpr int SIZE = Type::field_size(OFFSET);
        copy(OFFSET, OFFSET * STRIP + output * SIZE, SIZE);
        for_fields<Type, OFFSET + SIZE>(output, copy);
    }
}

template <class Type>
INLINE size_t blocks_at(int width, int output, int block) {
    return (size_t(output / STRIP) * (width / Type::SPAN) + block) * Type::SIZE * STRIP;
}

template <class Type>
void pack(const uint8_t* from, int width, int outputs, uint8_t* band) {
    const int blocks = width / Type::SPAN;
    if (outputs < BAND) memset(band, 0, size_t(blocks) * Type::SIZE * BAND);
    for (int block = 0; block < blocks; block++) {
        for (int output = 0; output < outputs; output++) {
            const uint8_t* source = from + (size_t(output) * blocks + block) * Type::SIZE;
            uint8_t* to = band + blocks_at<Type>(width, output, block);
            for_fields<Type>(output % STRIP, [&](int plain, int packed, int size) {
                memcpy(to + packed, source + plain, size);
            });
        }
    }
}

template <class Type>
void unpack(const uint8_t* band, int width, int output, int block, uint8_t* to) {
    const uint8_t* from = band + blocks_at<Type>(width, output, block);
    for_fields<Type>(output % STRIP, [&](int plain, int packed, int size) {
        memcpy(to + plain, from + packed, size);
    });
}

}  // namespace
}  // namespace localspec
