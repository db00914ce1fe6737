// What the descriptions of ggml's weight formats share. A format has blocks of SPAN weights in SIZE
// bytes, and its `read` unpacks step `s` of a block. Numbers passed to the `Panel` p are offsets in
// ggml's block.
#pragma once

#include "../microkernel.h"
#include "../packing.h"

namespace localspec {
namespace {

constexpr uint32_t BYTES = 0x01010101;

// `count` bits of each byte, moved from bit `from` to bit `to`.
INLINE U bits(U x, int from, int count, int to = 0) {
    return (from > to ? x >> (from - to) : x << (to - from)) & (((1u << count) - 1) << to) * BYTES;
}

// Weights 4 j to 4 j + 3 of 32, where 16 bytes hold the first half low and the second half high.
INLINE U nibbles(auto p, int offset, int j) {
    return bits(p.word(offset + j % 4 * 4), j / 4 * 4, 4);
}

// A table for `lookup`, with `bias` added to each value.
struct Table {
    uint8_t bytes[16];
    constexpr Table(const int (&values)[16], int bias) : bytes{} {
        for (int i = 0; i < 16; i++) bytes[i] = uint8_t(values[i] + bias);
    }
};

// Each byte of `order` says which of a word's bytes goes in its place.
INLINE U reordered(U x, uint32_t order) {
    U places = {};
    UNROLL for (int lane = 0; lane < LANES; lane++) places[lane] = lane % 4 * 4 * BYTES + order;
    return shuffle(x, places);
}

// Bits 4 j to 4 j + 3 of a word, as four bytes that are 0 or 1.
INLINE U flags(U x, int j) {
    const U alone = reordered(x, j / 2 * BYTES) & 0x08040201u << j % 2 * 4;
    return (U)smaller((B)alone, B{} + 1);
}

// The value of the low 7 bits as a float with 4 bits of exponent and 3 of mantissa.
INLINE F e4m3(U x) {
    const U low = x & 127;
    return (I)low < 8 ? floats(low) * (1.0f / 512) : (F)((low << 20) + (120 << 23));
}

// A block that opens with HEAD bytes of 16-bit fields.
template <ggml_type TYPE_, int SPAN_, int SIZE_, int HEAD, class Step_>
struct Blocks {
    using Step = Step_;
    static constexpr ggml_type TYPE = TYPE_;
    static constexpr int SPAN = SPAN_, SIZE = SIZE_;
    // Whether its steps run in a loop. That suits a format whose `read` takes longer than fetching
    // its bytes, and compiles in a fraction of the time.
    static constexpr bool LOOPED = false;
    // Whether it has an `index`, which puts a grid's index together from several fields.
    static constexpr bool JOINS_INDICES = false;
    // Up to this offset, each word of a run of 32 bytes takes two from either half of the run.
    static constexpr int ZIPPED = 0;
    static constexpr int field_size(int offset) { return offset < HEAD ? 2 : 4; }
};

}  // namespace
}  // namespace localspec
