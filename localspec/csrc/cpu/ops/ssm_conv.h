// The causal convolution before a gated delta net, in which a token follows its own ancestors.
//
// llama.cpp joins each sequence's cached window to the new tokens (CONCAT), caches the end of that
// (CPY), and convolves it (SSM_CONV). These functions do the three, and agree to keep the joined
// tensor by token and then by channel, which is not ggml's order.
#pragma once

#include "ggml.h"
#include "thread_team.h"
#include "trees.h"

namespace localspec {

// The window's rows, and then the tokens', for each sequence.
struct JoinedRows {
    const float* data;
    int channels, window, tokens;

    JoinedRows(const ggml_tensor* concat, const float* data);
    // The window's rows have negative numbers.
    const float* row(int sequence, int token) const {
        return data + (size_t(sequence) * (window + tokens) + window + token) * channels;
    }
    // Writes the window that follows this token, as llama.cpp caches it.
    void write_window(const Trees& trees, int sequence, int token, float* to) const;
};

constexpr int MAX_TAPS = 8;

void join_window(ThreadTeam& team, const ggml_tensor* concat);
void convolve(ThreadTeam& team, const ggml_tensor* op, const Trees& trees);

}  // namespace localspec
