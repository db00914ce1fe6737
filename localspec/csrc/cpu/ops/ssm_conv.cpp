#include "ssm_conv.h"

#include <algorithm>

#include "tensor_rows.h"

namespace localspec {
namespace {

constexpr int CHANNELS_A_TASK = 256;

// Calls `task(first, count)` for each run of channels.
template <class Task>
void for_channels(ThreadTeam& team, int channels, const Task& task) {
    team.parallel_for((channels + CHANNELS_A_TASK - 1) / CHANNELS_A_TASK, [&](int index, int) {
        const int first = index * CHANNELS_A_TASK;
        task(first, std::min(CHANNELS_A_TASK, channels - first));
    });
}

}  // namespace

JoinedRows::JoinedRows(const ggml_tensor* concat, const float* data)
    : data(data),
      channels(int(concat->ne[1])),
      window(int(concat->src[0]->ne[0])),
      tokens(int(concat->src[1]->ne[0])) {}

void JoinedRows::write_window(const Trees& trees, int sequence, int token, float* to) const {
    for (int tap = window - 1; tap >= 0; tap--, token = trees.parent_of(sequence, token)) {
        const float* from = row(sequence, token);
        for (int c = 0; c < channels; c++) to[c * window + tap] = from[c];
    }
}

void join_window(ThreadTeam& team, const ggml_tensor* concat) {
    const ggml_tensor *windows = concat->src[0], *transposed = concat->src[1];
    const JoinedRows joined(concat, static_cast<float*>(concat->data));
    for_channels(team, joined.channels, [&](int first, int count) {
        for (int sequence = 0; sequence < concat->ne[2]; sequence++) {
            const auto row = [&](int t) {
                return const_cast<float*>(joined.row(sequence, t)) + first;
            };
            const float* window = row_of<float>(windows, first, sequence);
            for (int tap = 0; tap < joined.window; tap++) {
                float* to = row(tap - joined.window);
                for (int c = 0; c < count; c++) to[c] = window[c * joined.window + tap];
            }
            const uint8_t* tokens = row_of<uint8_t>(transposed, first, sequence);
            for (int t = 0; t < joined.tokens; t++) {
                const uint8_t* from = tokens + t * transposed->nb[0];
                std::copy_n(reinterpret_cast<const float*>(from), count, row(t));
            }
        }
    });
}

void convolve(ThreadTeam& team, const ggml_tensor* op, const Trees& trees) {
    const JoinedRows joined(op->src[0], static_cast<float*>(op->src[0]->data));
    for_channels(team, joined.channels, [&](int first, int count) {
        float weights[MAX_TAPS][CHANNELS_A_TASK];
        for (int c = 0; c < count; c++) {
            const float* taps = row_of<float>(op->src[1], first + c);
            for (int tap = 0; tap <= joined.window; tap++) weights[tap][c] = taps[tap];
        }
        for (int sequence = 0; sequence < op->ne[2]; sequence++) {
            for (int t = 0; t < joined.tokens; t++) {
                float sums[CHANNELS_A_TASK] = {};
                for (int tap = joined.window, token = t; tap >= 0; tap--) {
                    const float* from = joined.row(sequence, token) + first;
                    for (int c = 0; c < count; c++) sums[c] += from[c] * weights[tap][c];
                    token = trees.parent_of(sequence, token);
                }
                std::copy_n(sums, count, row_of<float>(op, t, sequence) + first);
            }
        }
    });
}

}  // namespace localspec
