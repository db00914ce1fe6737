// The microkernels of matrix multiplication. A step holds as many weights of each output as fit in
// registers, and is unpacked once for all rows. Each kind of step has its own format of
// activations, and adds their product to a row's sums.
#pragma once

#include "vectors.h"

namespace localspec {
namespace {

// 32 weights that are `scale * (code - OFFSET)` or `scale * code - minimum`, with a scale and a
// minimum for each of PARTS parts. Activations are rounded to bytes, with a scale for each 32.
//
// If a format keeps NEIGHBOURS consecutive weights in one byte, shifting a word gives four weights
// that lie so far apart. The activations are then put in that order too.
template <int BITS, int OFFSET, int PARTS = 1, bool HAS_MINIMUM = false, int NEIGHBOURS = 1>
struct IntegerStep {
    static_assert(!(OFFSET && HAS_MINIMUM));
    static constexpr int LENGTH = 32, TILE = 40;
    // The others need two sums for each row, and a group's would not fit in the registers.
    static constexpr int GROUP = PARTS == 1 && (BYTE_BIAS || BITS <= 5) ? ROW_GROUP : 1;

    struct alignas(16) Activations {
        int8_t bytes[LENGTH];
        float scale;
        union {
            // A dot product that starts here ends as the float ROUNDER + its value, less the
            // offset's share. That spares a conversion, and ROUNDER goes with the multiplication by
            // the scale.
            uint32_t start;
            float negated_sum;  // With a minimum, where they all start at ROUNDER.
        } parts[PARTS];
    };

    U codes[8][PANELS];
    F scale[PARTS][PANELS], minimum[PARTS][PANELS];

    static INLINE Activations prepare(const float* x) {
        uint32_t most = 0;  // Magnitudes order as their bits do, and a NaN comes out on top.
        for (int k = 0; k < LENGTH; k++) most = larger(most, load<uint32_t>(x + k) & 0x7fffffff);
        const float peak = load<float>(&most), inverse = peak > 1e-30f ? 127 / peak : 0;
        Activations a = {{}, peak / 127, {}};
        uint32_t rounded[LENGTH];
        UNROLL for (int k = 0; k < LENGTH; k += LANES) {
            store(rounded + k, (U)fma(load<F>(x + k), all(inverse), all(ROUNDER)) - ROUNDER_BITS);
        }
        for (int k = 0; k < LENGTH; k++) {
            const int word = k - k % (4 * NEIGHBOURS), shift = k / 4 % NEIGHBOURS;
            a.bytes[k] = int8_t(rounded[NEIGHBOURS == 1 ? k : word + k % 4 * NEIGHBOURS + shift]);
        }
        for (int part = 0; part < PARTS; part++) {
            uint32_t sum = 0;
            for (int k = 0; k < LENGTH / PARTS; k++) sum += rounded[part * LENGTH / PARTS + k];
            if constexpr (HAS_MINIMUM) {
                a.parts[part].negated_sum = -a.scale * int32_t(sum);
            } else {
                a.parts[part].start = ROUNDER_BITS - OFFSET * sum;
            }
        }
        return a;
    }

    template <int ROWS>
    INLINE void add(const Activations* rows, F (*sums)[PANELS]) const {
        constexpr int N = 8 / PARTS;
        // Taking ROUNDER from both parts at once saves an instruction, and costs a unit or so of
        // the dot product. With wide codes that is far below the bytes' rounding.
        constexpr bool AT_ONCE = PARTS == 2 && BITS >= 6;
        F products[ROWS][PANELS];
        UNROLL for (int part = 0; part < PARTS; part++) {
            U dots[ROWS][PANELS];
            UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (U& each : dots[r]) {
                each = U{} + (OFFSET ? rows[r].parts[part].start : ROUNDER_BITS);
            }
            dot<N, BITS>(codes + part * N, rows->bytes + part * N * 4, sizeof *rows, dots);
            UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int p = 0; p < PANELS; p++) {
                const F value = part && !AT_ONCE ? (F)dots[r][p] - ROUNDER : (F)dots[r][p];
                const F excess = AT_ONCE ? scale[0][p] + scale[PARTS - 1][p] : scale[0][p];
                products[r][p] =
                    fma(value, scale[part][p], part ? products[r][p] : -ROUNDER * excess);
            }
        }
#ifdef __AVX2__
        // Or Clang finishes one row after another, which undoes what groups gain.
        if constexpr (ROWS == 4) {
            asm(""
                : "+x"(products[0][0]), "+x"(products[1][0]), "+x"(products[2][0]),
                  "+x"(products[3][0]));
        }
#endif
        UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int p = 0; p < PANELS; p++) {
            F sum = sums[r][p];
            if constexpr (HAS_MINIMUM) {
                UNROLL for (int part = 0; part < PARTS; part++) {
                    sum = fma(minimum[part][p], all(rows[r].parts[part].negated_sum), sum);
                }
            }
            sums[r][p] = fma(products[r][p], all(rows[r].scale), sum);
        }
    }
};

// 8 weights as floats. Activations stay as they are.
struct FloatStep {
    static constexpr int LENGTH = 8, TILE = 32, GROUP = ROW_GROUP;

    struct Activations {
        float x[LENGTH];
    };

    F weights[LENGTH][PANELS];

    static INLINE Activations prepare(const float* x) { return load<Activations>(x); }

    template <int ROWS>
    INLINE void add(const Activations* rows, F (*sums)[PANELS]) const {
        F products[ROWS][PANELS];
        UNROLL for (int k = 0; k < LENGTH; k++) UNROLL for (int r = 0; r < ROWS; r++) {
            const F x = all(rows[r].x[k]);
            UNROLL for (int p = 0; p < PANELS; p++) {
                products[r][p] = k ? fma(weights[k][p], x, products[r][p]) : weights[k][p] * x;
            }
        }
        UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int p = 0; p < PANELS; p++) sums[r][p] +=
            products[r][p];
    }
};

}  // namespace
}  // namespace localspec
