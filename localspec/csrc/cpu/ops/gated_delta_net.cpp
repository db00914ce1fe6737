#include "gated_delta_net.h"

#include <algorithm>
#include <cmath>

#include "tensor_rows.h"

namespace localspec {
namespace {

enum DeltaSource { QUERY, KEY, VALUE, GATE, BETA };

// Gives each token of a tree the slots that it reads and writes. A token's last child overwrites
// the token's own slot, so a chain needs only one.
void assign_slots(std::span<const int32_t> parents, DeltaToken* tokens) {
    int slots = 0;
    for (auto at = parents.begin(); at != parents.end(); at++) {
        const auto has_later_child = [&](int32_t token) {
            return std::find(at + 1, parents.end(), token) != parents.end();
        };
        const int32_t index = int32_t(at - parents.begin()), parent = *at;
        DeltaToken& token = tokens[index];
        token.from = parent < 0 ? IN_PLACE : tokens[parent].to;
        if (!has_later_child(index)) {
            token.to = NOT_KEPT;
        } else {
            token.to = parent < 0 || has_later_child(parent) ? slots++ : token.from;
        }
    }
}

}  // namespace

bool GatedDeltaNetOp::supports(const ggml_tensor* op) {
    const ggml_tensor* values = op->src[VALUE];
    const int snapshots = op->op_params[0];
    const auto fits = [&](const ggml_tensor* t) {
        return t->type == GGML_TYPE_F32 && t->ne[0] == values->ne[0] && t->nb[0] == sizeof(float) &&
               t->ne[3] == values->ne[3];
    };
    return snapshots == 1 && values->ne[0] % STATE_MULTIPLE == 0 && op->src[GATE]->ne[0] == 1 &&
           fits(op->src[QUERY]) && fits(op->src[KEY]) && fits(values);
}

void GatedDeltaNetOp::run(ThreadTeam& team, const ggml_tensor* op, int first_cell,
                          const Trees& trees, std::vector<Scratch>& scratch) {
    const ggml_tensor *queries = op->src[QUERY], *keys = op->src[KEY], *values = op->src[VALUE];
    size_ = int(values->ne[0]), heads_ = int(values->ne[1]);
    const int count = int(values->ne[2]), sequences = int(values->ne[3]);
    const std::span records = std::span(records_).subspan(first_cell, sequences);
    size_t most_accepted = 0;
    for (Record& record : records) {
        const size_t needed = size_t(trees.size) * heads_ * (2 * size_ + 1);
        record.numbers.resize(std::max(record.numbers.size(), needed));
        most_accepted = std::max(most_accepted, record.accepted.size());
    }
    const size_t slot_bytes = sizeof(float) * trees.size * MAX_STATE_ROWS * size_;
    scratch.resize(std::max<size_t>(scratch.size(), team.size()));
    for (Scratch& each : scratch)
        each.reserve(slot_bytes + sizeof(DeltaToken) * (most_accepted + count));

    team.parallel_for(sequences * heads_, [&](int task, int thread) {
        const int sequence = task / heads_, head = task % heads_;
        Record& record = records[sequence];
        auto* const replays = reinterpret_cast<DeltaToken*>(scratch[thread].data() + slot_bytes);
        DeltaToken* tokens = replays;
        for (int32_t accepted : record.accepted) *tokens++ = replay_of(record, accepted, head);
        for (int t = 0; t < count; t++) {
            const size_t output = (size_t(sequence) * count + t) * heads_ + head;
            tokens[t] = {
                .key = row_of<float>(keys, head % keys->ne[1], t, sequence),
                .decay = std::exp(*row_of<float>(op->src[GATE], head, t, sequence)),
                .correction = trees.empty() ? nullptr : recorded(record, t, head) + size_,
                .query = row_of<float>(queries, head % queries->ne[1], t, sequence),
                .value = row_of<float>(values, head, t, sequence),
                .beta = *row_of<float>(op->src[BETA], head, t, sequence),
                .out = static_cast<float*>(op->data) + output * size_,
            };
        }
        if (!trees.empty()) assign_slots(trees.parents_in(sequence), tokens);
        isa_.delta_rule(state_of(first_cell + sequence, head), size_, replays,
                        int(tokens + count - replays),
                        reinterpret_cast<float*>(scratch[thread].data()));
        // The replays needed the old keys until now.
        for (int t = 0; t < trees.size; t++) {
            std::copy_n(tokens[t].key, size_, recorded(record, t, head));
            recorded(record, t, head)[2 * size_] = tokens[t].decay;
        }
    });
    for (Record& record : records) record.accepted.clear();
}

void GatedDeltaNetOp::accept(int cell, std::span<const int32_t> path) {
    records_[cell].accepted.assign(path.begin(), path.end());
}

void GatedDeltaNetOp::flush() {
    std::vector<DeltaToken> replays;
    for (int cell = 0; cell < int(records_.size()); cell++) {
        Record& record = records_[cell];
        for (int head = 0; head < heads_ && !record.accepted.empty(); head++) {
            replays.clear();
            for (int32_t token : record.accepted) replays.push_back(replay_of(record, token, head));
            isa_.delta_rule(state_of(cell, head), size_, replays.data(), int(replays.size()),
                            nullptr);
        }
        record.accepted.clear();
    }
}

float* GatedDeltaNetOp::recorded(Record& record, int token, int head) const {
    return record.numbers.data() + size_t(token * heads_ + head) * (2 * size_ + 1);
}

DeltaToken GatedDeltaNetOp::replay_of(Record& record, int token, int head) const {
    float* numbers = recorded(record, token, head);
    return {.key = numbers, .decay = numbers[2 * size_], .correction = numbers + size_};
}

float* GatedDeltaNetOp::state_of(int cell, int head) const {
    return row_of<float>(states_, cell) + size_t(head) * size_ * size_;
}

}  // namespace localspec
