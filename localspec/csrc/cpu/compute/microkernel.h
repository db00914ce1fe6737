// The microkernels of matrix multiplication. A step holds as many weights of each output as fit in
// registers, and is unpacked once for all rows. Each kind of step has its own format of
// activations, and adds their product to a row's sums.
#pragma once

#include "vectors.h"

namespace localspec {
namespace {

// 32 weights that are `scale * (code - OFFSET) - minimum`, with a scale for each of PARTS parts.
// Activations are rounded to bytes, with a scale for each 32.
template <int BITS, int OFFSET, int PARTS = 1, bool HAS_MINIMUM = false>
struct IntegerStep {
    static constexpr int LENGTH = 32, TILE = 40;

    struct Activations {
        int8_t bytes[LENGTH];
        float scale, negated_sum;
        // A dot product that starts here ends as the float ROUNDER + its value, less the offset's
        // share. That spares a conversion, and ROUNDER goes with the multiplication by the scale.
        uint32_t start[2];
    };

    U codes[8][PANELS];
    F scale[PARTS][PANELS], minimum[PANELS];

    static INLINE Activations prepare(const float* x) {
        uint32_t most = 0;  // Magnitudes order as their bits do, and a NaN comes out on top.
        for (int k = 0; k < LENGTH; k++) most = larger(most, load<uint32_t>(x + k) & 0x7fffffff);
        const float peak = load<float>(&most), inverse = peak > 1e-30f ? 127 / peak : 0;
        Activations a = {{}, peak / 127, 0, {}};
        uint32_t rounded[LENGTH], total = 0;
        UNROLL for (int k = 0; k < LENGTH; k += LANES) {
            store(rounded + k, (U)fma(load<F>(x + k), all(inverse), all(ROUNDER)) - ROUNDER_BITS);
        }
        for (int k = 0; k < LENGTH; k++) a.bytes[k] = int8_t(rounded[k]);
        for (int part = 0; part < PARTS; part++) {
            uint32_t sum = 0;
            for (int k = 0; k < LENGTH / PARTS; k++) sum += rounded[part * LENGTH / PARTS + k];
            a.start[part] = ROUNDER_BITS - OFFSET * sum;
            total += sum;
        }
        a.negated_sum = -a.scale * int32_t(total);
        return a;
    }

    INLINE void add(const Activations& a, F* sums) const {
        constexpr int N = 8 / PARTS;
        F products[PANELS];
        // Exact for one part. Two cost a unit or so of the dot product, far below the bytes'
        // rounding.
        UNROLL for (int p = 0; p < PANELS; p++) {
            products[p] = -ROUNDER * (PARTS == 1 ? scale[0][p] : scale[0][p] + scale[PARTS - 1][p]);
        }
        UNROLL for (int part = 0; part < PARTS; part++) {
            U dots[PANELS];
            UNROLL for (U& each : dots) each = U{} + a.start[part];
            dot<N, BITS>(codes + part * N, a.bytes + part * N * 4, dots);
            UNROLL for (int p = 0; p < PANELS; p++) products[p] =
                fma((F)dots[p], scale[part][p], products[p]);
        }
        const F own = all(a.scale), negated_sum = all(a.negated_sum);
        UNROLL for (int p = 0; p < PANELS; p++) {
            sums[p] = fma(products[p], own,
                          HAS_MINIMUM ? fma(minimum[p], negated_sum, sums[p]) : sums[p]);
        }
    }
};

// 8 weights as floats. Activations stay as they are.
struct FloatStep {
    static constexpr int LENGTH = 8, TILE = 32;

    struct Activations {
        float x[LENGTH];
    };

    F weights[LENGTH][PANELS];

    static INLINE Activations prepare(const float* x) { return load<Activations>(x); }

    INLINE void add(const Activations& a, F* sums) const {
        F products[PANELS];
        UNROLL for (int k = 0; k < LENGTH; k++) UNROLL for (int p = 0; p < PANELS; p++) {
            products[p] = k ? fma(weights[k][p], all(a.x[k]), products[p]) : weights[k][p] * a.x[k];
        }
        UNROLL for (int p = 0; p < PANELS; p++) sums[p] += products[p];
    }
};

}  // namespace
}  // namespace localspec
