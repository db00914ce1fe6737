// What one instruction set's kernels offer. This is all that the device knows of them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ggml.h"

namespace localspec {

// Work on a matrix is shared out in bands of this many outputs.
constexpr int BAND = 32;

// A packed matrix. It is `padded` with zeros to whole bands.
struct Packed {
    uint8_t* data;
    int width, outputs, padded;
};

// The product of the band from output `first` with a tile of rows. Those are `rows` of `out`.
struct Product {
    Packed matrix;
    int first;
    const uint8_t* activations;
    const int32_t* rows;
    int height;
    float* out;
};

// One type of weights. Packing reorders the bytes of its blocks and changes none.
struct Format {
    ggml_type type;
    int span, size;       // The weights in a block, and its bytes.
    int tile;             // The most rows in a `Product`.
    int step, step_size;  // Activations are prepared `step` at a time, into `step_size` bytes.
    // Packs the band from output `first`. `plain` is the whole matrix.
    void (*pack)(const Packed& matrix, int first, const uint8_t* plain);
    // Writes the rows of the band from output `first`, the first of them at `rows`.
    void (*unpack)(const Packed& matrix, int first, uint8_t* rows);
    // Writes each step `height` steps after the last, so that a tile's rows lie side by side.
    void (*prepare)(const float* row, int count, int height, uint8_t* to);
    void (*multiply)(const Product& product);
};

// Keys or values, from some head on: `size` numbers for each head of each cell, as F16 or Q8_0.
struct Cache {
    const uint8_t* data;
    size_t cell_stride, head_stride;
    int size;
    bool quantised;
};

// `bias` is the mask of the cells after the shared ones. `sink` is minus infinity if there is none.
struct Query {
    const float* vector;
    const float* bias;
    float sink;
    float* out;
};

// `height` queries for each of some heads. The first `shared` of `cells` are masked for none.
struct Attention {
    Cache keys, values;
    const int32_t* cells;
    int count, shared;
    const Query* queries;
    int heads, height;
    // The cells are cut into so many pieces, which different threads can take.
    int pieces;
    float scale, cap;
    // A number for each head, which is rewritten. Keeping it for the next call saves only time.
    float* last_peaks;
};

// Attention takes heads of a multiple of this size, and so many heads and queries at a time.
constexpr int HEAD_MULTIPLE = 64, MOST_HEADS = 16, MOST_QUERIES = 48;

struct InstructionSet {
    const Format* formats;
    int format_count;
    size_t (*attention_scratch)(const Attention& attention);
    // Attention's steps, in order, on one scratch. The calls of one step may run side by side.
    void (*score)(const Attention& attention, uint8_t* scratch, int piece);
    void (*weigh)(const Attention& attention, uint8_t* scratch, int query);
    void (*sum)(const Attention& attention, uint8_t* scratch, int piece);
    // Rewrites `last_peaks`. If it gives true, `sum` must be done once more.
    bool (*revise)(const Attention& attention, uint8_t* scratch);
    void (*finish)(const Attention& attention, uint8_t* scratch);
};

}  // namespace localspec
