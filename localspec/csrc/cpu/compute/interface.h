// The table of kernels that is compiled for each instruction set. The rest of the C++ calls the
// kernels only through this table.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ggml.h"

namespace localspec {

// Threads divide a matrix into bands of this many outputs.
constexpr int BAND = 32;

// A packed matrix. It is `padded` with zeros to whole bands.
struct Packed {
    uint8_t* data;
    int width, outputs, padded;
};

// One band of a matrix, starting at output `first`, times a tile of `height` activation rows.
// `rows` gives the row of `out` for each of them.
struct Product {
    Packed matrix;
    int first;
    const uint8_t* activations;
    const int32_t* rows;
    int height;
    float* out;
};

// The kernels for one ggml type. Packing reorders the bytes of its blocks and changes none.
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

// A view of a layer's keys or values, starting at some head. Each head of each KV cell has `size`
// numbers, as F16 or Q8_0.
struct KVView {
    const uint8_t* data;
    size_t cell_stride, head_stride;
    int size;
    bool quantised;
};

// One query head of one token. `bias` is its mask for the cells after the shared ones. `sink` is
// minus infinity if the model has no attention sinks.
struct Query {
    const float* vector;
    const float* bias;
    float sink;
    float* out;
};

// The arguments of one attention call: `height` queries for each of `heads` KV heads. The first
// `shared` of `cells` are visible to all of the queries.
struct Attention {
    KVView keys, values;
    const int32_t* cells;
    int count, shared;
    const Query* queries;
    int heads, height;
    // The cells are divided into this many splits, which different threads can take (split-KV).
    int splits;
    float scale, cap;
    // Each head's largest value, which the call overwrites. Passing those of the last call saves
    // time, and does not change the result.
    float* last_peaks;
};

// The head size must be a multiple of HEAD_MULTIPLE. The others are the limits of one call.
constexpr int HEAD_MULTIPLE = 64, MAX_HEADS = 16, MAX_QUERIES = 48;

// A gated delta net's head size must be a multiple of STATE_MULTIPLE. Its scratch buffer has slots,
// each for MAX_STATE_ROWS rows of a state.
constexpr int STATE_MULTIPLE = 16, MAX_STATE_ROWS = 8;
// In place of a slot: the head's own state, and no state at all.
constexpr int IN_PLACE = -1, NOT_KEPT = -2;

// One token of one head of a gated delta net. Without a `query` the token is replayed, and its
// `correction` is read. Otherwise that is written, unless it is null.
struct DeltaToken {
    const float* key;
    float decay;
    float* correction;
    const float *query = nullptr, *value = nullptr;
    float beta = 0;
    float* out = nullptr;
    // The slots of the state before the token, and after it.
    int from = IN_PLACE, to = IN_PLACE;
    // The dot product of the key and the query, which the kernel fills in.
    float overlap = 0;
};

struct InstructionSet {
    const Format* formats;
    int format_count;
    size_t (*attention_scratch)(const Attention& attention);
    // The phases of attention, in order, on one scratch buffer. The calls of one phase may run in
    // parallel.
    void (*score)(const Attention& attention, uint8_t* scratch, int split);
    void (*softmax)(const Attention& attention, uint8_t* scratch, int query);
    void (*sum)(const Attention& attention, uint8_t* scratch, int split);
    // Updates `last_peaks`. If it returns true, `sum` must be run again.
    bool (*revise)(const Attention& attention, uint8_t* scratch);
    void (*finish)(const Attention& attention, uint8_t* scratch);
    // Takes a head's square state through the tokens, in their order.
    void (*delta_rule)(float* state, int size, DeltaToken* tokens, int count, float* scratch);
};

}  // namespace localspec
