// The grids of the IQ formats, as the kernels read them. `cpu/ops/grid.cpp` makes them from ggml's.
#pragma once

#include <cstdint>

namespace localspec {

// What is added to a weight of IQ3_S, and to one of IQ3_XXS or IQ2, so that no code is negative.
constexpr int NARROW_GRID_OFFSET = 16, WIDE_GRID_OFFSET = 64;

// A point has a byte for each of four weights. If it has eight, the last four are in the high
// nibbles. Each is twice the rank of the weight among the grid's values. That is the place of its
// code in `levels`, and the code of its negative follows.
template <int SIZE>
struct Grid {
    uint8_t levels[16];
    uint32_t points[SIZE];
};

extern const Grid<256> IQ3_XXS_GRID, IQ2_XXS_GRID;
// Points 256 to 511 are in the high nibbles of the first 256, so that a byte is index enough.
extern const Grid<256> IQ3_S_GRID;
extern const Grid<512> IQ2_XS_GRID;
extern const Grid<1024> IQ2_S_GRID;
extern const Grid<2048> IQ1_GRID;

}  // namespace localspec
