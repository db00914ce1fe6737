// Fills a `llama_batch` with runs of tokens and with trees, and tells llama.cpp when to abort.
#include <algorithm>
#include <cstdint>

#include "exported.h"

namespace localspec {

// The layout of `llama_batch`.
struct LlamaBatch {
    int32_t n_tokens, *token;
    float* embd;
    int32_t *pos, *n_seq_id, **seq_id;
    int8_t* logits;
};

// The sequence ids that branches borrow, as in `backend/kv/branches.py`. Sequence `first + i`
// shares the first `shared[i]` positions of sequence `source[i]`, or of none if that is -1.
struct BranchSeqPool {
    void* memory;
    bool (*seq_rm)(void* memory, int32_t seq_id, int32_t start, int32_t end);
    void (*seq_cp)(void* memory, int32_t source, int32_t seq_id, int32_t start, int32_t end);
    int32_t first, count, n_lent, source[16], shared[16];
    bool keeps_prefix, microsoft_stl;
};

namespace {

// Gives a sequence that holds the same `length` positions as `source`.
int32_t lend(BranchSeqPool& pool, int32_t source, int32_t length) {
    const int32_t i = pool.n_lent++, seq_id = pool.first + i;
    if (pool.source[i] != source) {
        if (pool.source[i] >= 0) pool.seq_rm(pool.memory, seq_id, 0, -1);
        pool.shared[i] = 0;
    }
    pool.seq_cp(pool.memory, source, seq_id, pool.shared[i], -1);
    pool.source[i] = source, pool.shared[i] = length;
    return seq_id;
}

// With samplers, `llm_graph_params::allow_reuse` needs each token's first sequence id to be the
// same as in the last batch. `llama_decode` passes the ids through a `std::unordered_set`, so this
// orders them to make `own` come out first. In both libraries a new id goes in front of the others
// of its bucket. libstdc++ starts with 13 buckets and puts a new one first; Microsoft's has 8, and
// puts it last. Macs use no samplers, as their memory is unified.
void order_for_reuse(int32_t* ids, int32_t count, int32_t own, bool microsoft_stl) {
    const auto rank = [&](int32_t id) {
        if (id == own) return 1;
        if ((id - own) % (microsoft_stl ? 8 : 13) == 0) return 0;
        return microsoft_stl ? 2 : -1;
    };
    std::sort(ids, ids + count, [&](int32_t a, int32_t b) { return rank(a) < rank(b); });
}

}  // namespace

// Appends tokens to one sequence, `step` positions apart, with logits for the last `n_outputs`.
EXPORTED void localspec_add_tokens(LlamaBatch* batch, const int32_t* tokens, int32_t count,
                                   int32_t seq_id, int32_t position, int32_t step,
                                   int32_t n_outputs) {
    for (int32_t i = 0; i < count; i++) {
        const int32_t at = batch->n_tokens++;
        if (batch->token) batch->token[at] = tokens[i];
        batch->pos[at] = position + i * step;
        batch->n_seq_id[at] = 1;
        batch->seq_id[at][0] = seq_id;
        batch->logits[at] = i >= count - n_outputs;
    }
}

// Appends a tree whose root is at `position`, with logits for every token. The first leaf continues
// the sequence `seq_id`, each other leaf borrows one, and a token belongs to the sequences of all
// the leaves below it. With a `main_chain_len`, every token after that many counts as a leaf.
// Writes one of each token's sequences to `owners`, and `seq_id` wherever that is among them.
// Gives false if the pool has too few sequences.
EXPORTED bool localspec_add_tree(LlamaBatch* batch, BranchSeqPool* pool, const int32_t* tokens,
                                 const int32_t* parents, int32_t count, int32_t main_chain_len,
                                 int32_t seq_id, int32_t position, int32_t* owners) {
    const int32_t start = batch->n_tokens;
    int32_t *pos = batch->pos + start, *n_seq_id = batch->n_seq_id + start;
    int32_t** ids = batch->seq_id + start;
    for (int32_t i = 0; i < count; i++) {
        batch->token[start + i] = tokens[i];
        batch->logits[start + i] = true;
        pos[i] = i ? pos[parents[i]] + 1 : position;
        n_seq_id[i] = 0;
    }
    for (int32_t leaf = 0; leaf < count; leaf++) {
        const bool is_inner = main_chain_len ? leaf < main_chain_len - 1
                                             : std::count(parents, parents + count, leaf) > 0;
        if (is_inner) continue;
        if (n_seq_id[0] && pool->n_lent == pool->count) return false;
        const int32_t id = n_seq_id[0] ? lend(*pool, seq_id, position) : seq_id;
        for (int32_t i = leaf; i >= 0; i = parents[i]) ids[i][n_seq_id[i]++] = id;
    }
    for (int32_t i = 0; i < count; i++) {
        owners[i] = ids[i][0];
        order_for_reuse(ids[i], n_seq_id[i], owners[i], pool->microsoft_stl);
    }
    batch->n_tokens += count;
    return true;
}

// Removes from the branches of `source` their draft tokens, and all beyond `length` positions.
EXPORTED void localspec_cut_branches(BranchSeqPool* pool, int32_t source, int32_t length) {
    for (int32_t i = 0; i < pool->count; i++) {
        if (pool->source[i] != source) continue;
        pool->shared[i] = pool->keeps_prefix ? std::min(pool->shared[i], length) : 0;
        pool->seq_rm(pool->memory, pool->first + i, pool->shared[i], -1);
        if (!pool->shared[i]) pool->source[i] = -1;
    }
}

// A `ggml_abort_callback`. ggml calls it after every operation, so it must not wait for the GIL.
EXPORTED bool localspec_is_set(const volatile bool* flag) { return *flag; }

}  // namespace localspec
