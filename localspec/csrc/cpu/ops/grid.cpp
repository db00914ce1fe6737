// Makes the grids as the library loads. That is why they are not with the kernels, whose
// instructions the processor may lack.
#include "../compute/grid.h"

#define GGML_COMMON_IMPL_CPP
#include "ggml-common.h"

namespace localspec {
namespace {

// Each of ggml's points has a signed byte for each weight.
template <class Point, int SIZE>
Grid<SIZE> ranked(const Point (&points)[SIZE], int offset) {
    const auto place = [](Point point, unsigned k) { return int8_t(point >> 8 * k) + 128; };
    bool used[256] = {};
    for (const Point point : points) {
        for (unsigned k = 0; k < sizeof point; k++) used[place(point, k)] = true;
    }
    Grid<SIZE> grid = {};
    uint32_t level_of[256] = {};
    for (int value = -128, level = 0; value < 128 && level < 16; value++) {
        if (!used[value + 128]) continue;
        level_of[value + 128] = level;
        grid.levels[level++] = uint8_t(offset + value);
        grid.levels[level++] = uint8_t(offset - value);
    }
    for (int i = 0; i < SIZE; i++) {
        for (unsigned k = 0; k < sizeof(Point); k++) {
            grid.points[i] |= level_of[place(points[i], k)] << (k % 4 * 8 + k / 4 * 4);
        }
    }
    return grid;
}

Grid<256> folded(const Grid<512>& whole) {
    Grid<256> grid;
    for (int i = 0; i < 16; i++) grid.levels[i] = whole.levels[i];
    for (int i = 0; i < 256; i++) grid.points[i] = whole.points[i] | whole.points[i + 256] << 4;
    return grid;
}

}  // namespace

const Grid<256> IQ3_XXS_GRID = ranked(iq3xxs_grid, WIDE_GRID_OFFSET);
const Grid<256> IQ3_S_GRID = folded(ranked(iq3s_grid, NARROW_GRID_OFFSET));
const Grid<256> IQ2_XXS_GRID = ranked(iq2xxs_grid, WIDE_GRID_OFFSET);
const Grid<512> IQ2_XS_GRID = ranked(iq2xs_grid, WIDE_GRID_OFFSET);
const Grid<1024> IQ2_S_GRID = ranked(iq2s_grid, WIDE_GRID_OFFSET);
const Grid<2048> IQ1_GRID = ranked(iq1s_grid, 0);

}  // namespace localspec
