// Scans rows of logits, samples tokens from them, and walks a verified tree of draft tokens.
//
// The structs are mirrored in `backend/step/logits.py` and `backend/sampling/chain.py`.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include "exported.h"

namespace localspec {

// The layouts of `llama_token_data` and `llama_token_data_array`.
struct Candidate {
    int32_t id;
    float logit, p;
};
struct CandidateArray {
    Candidate* data;
    size_t size;
    int64_t selected;
    bool sorted;
};

// A few of a row's largest logits, in descending order.
struct BestLogits {
    int32_t count, ids[16];
    float logits[16];
};

// A draft model's likeliest tokens, in descending order, and the entropy of its distribution.
struct DraftProbs {
    int32_t count, ids[5];
    double probs[5], entropy;
};

// A request's sampling, where the `top_k` best tokens that are not banned decide the result.
struct SamplingParams {
    void* chain;
    void (*apply_chain)(void* chain, CandidateArray* candidates);
    double temperature;
    int32_t top_k, n_banned;
    const int32_t* banned;
};

namespace {

// The `k` largest finite logits in descending order, and of equal ones the lowest id first.
// A row that `has_ids` comes from a GPU's top-k, and is followed by its ids as floats.
std::vector<Candidate> top_k(const float* row, int size, bool has_ids, int k) {
    constexpr int BLOCK = 32;
    const auto better = [](const Candidate& a, const Candidate& b) {
        return a.logit != b.logit ? a.logit > b.logit : a.id < b.id;
    };
    const size_t capacity = 2 * size_t(k) + 4 * BLOCK;
    std::vector<Candidate> best;
    best.reserve(capacity + BLOCK);
    float threshold = -std::numeric_limits<float>::infinity();
    for (int start = 0; start < size && k > 0; start += BLOCK) {
        const int end = std::min(size, start + BLOCK);
        // The compiler vectorises this count, and it is 0 for nearly every block.
        int above = 0;
        for (int i = start; i < end; i++) above += row[i] > threshold;
        if (!above) continue;
        for (int i = start; i < end; i++) {
            if (row[i] > threshold && std::isfinite(row[i])) {
                best.push_back({has_ids ? int32_t(row[size + i]) : i, row[i], 0});
            }
        }
        if (best.size() >= capacity) {
            std::nth_element(best.begin(), best.begin() + k - 1, best.end(), better);
            best.resize(k);
            threshold = best.back().logit;
        }
    }
    std::sort(best.begin(), best.end(), better);
    best.resize(std::min(best.size(), size_t(k)));
    return best;
}

// A hash into (0, 1) by SplitMix64's mixing steps. Changing it would change every seed's text.
double uniform(uint64_t bits) {
    bits *= 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return (double((bits ^ bits >> 31) >> 12) + 0.5) / double(uint64_t(1) << 52);
}

// The upper half of `counter` goes up by one for each position, and the token fills the lower.
double gumbel(uint64_t counter, int32_t token) {
    return -std::log(-std::log(uniform(counter + uint64_t(token))));
}

// Adding Gumbel noise to logits and taking the largest is a sample from their softmax.
template <typename GetCandidate>
int32_t draw(size_t count, GetCandidate candidate, uint64_t counter, double temperature) {
    int32_t token = candidate(0).id;
    double best = -std::numeric_limits<double>::infinity();
    for (size_t i = 0; i < count && count > 1; i++) {
        const Candidate each = candidate(i);
        const double score = each.logit + temperature * gumbel(counter, each.id);
        if (score > best) best = score, token = each.id;
    }
    return token;
}

// Gives -1 if the row has no usable logit.
int32_t sample(const SamplingParams& params, uint64_t counter, const float* row, int size,
               bool has_ids) {
    std::vector<Candidate> best = top_k(row, size, has_ids, params.top_k + params.n_banned);
    std::erase_if(best, [&](const Candidate& each) {
        return std::count(params.banned, params.banned + params.n_banned, each.id) > 0;
    });
    if (best.empty()) return -1;
    CandidateArray kept{best.data(), best.size(), -1, false};
    params.apply_chain(params.chain, &kept);
    return draw(kept.size, [&](size_t i) { return kept.data[i]; }, counter, params.temperature);
}

}  // namespace

// Writes the `k` largest logits and their ids, and gives how many there are.
EXPORTED int32_t localspec_top_k(const float* row, int32_t size, bool has_ids, int32_t k,
                                 int64_t* ids, float* logits) {
    const std::vector<Candidate> best = top_k(row, size, has_ids, k);
    for (size_t i = 0; i < best.size(); i++) ids[i] = best[i].id, logits[i] = best[i].logit;
    return int32_t(best.size());
}

// The same for at most 16, of which those with an id of `id_limit` or more are then dropped.
EXPORTED void localspec_best_logits(const float* row, int32_t size, bool has_ids, int32_t k,
                                    int32_t id_limit, BestLogits* out) {
    out->count = 0;
    for (const Candidate& each : top_k(row, size, has_ids, std::min(k, 16))) {
        if (each.id >= id_limit) continue;
        out->ids[out->count] = each.id;
        out->logits[out->count++] = each.logit;
    }
}

// The softmax of a draft model's logits, with the noise that the target will get at `counter`.
// The target's min-p and top-p will cut tokens that are over `cutoff` below the best, so those are
// pushed down, or noise would lift them to no purpose.
EXPORTED void localspec_draft_probs(const BestLogits* best, uint64_t counter, double temperature,
                                    double cutoff, double least, DraftProbs* out) {
    std::pair<double, int32_t> ranked[16];
    const double cut = best->logits[0] - cutoff + 1;
    for (int i = 0; i < best->count; i++) {
        double score = best->logits[i];
        if (temperature > 0) {
            score -= 1.5 * std::max(0.0, cut - score);
            score += temperature * gumbel(counter, best->ids[i]);
        }
        ranked[i] = {score, best->ids[i]};
    }
    std::stable_sort(ranked, ranked + best->count,
                     [](const auto& a, const auto& b) { return a.first > b.first; });
    double total = 0;
    for (int i = 0; i < best->count; i++) total += std::exp(ranked[i].first - ranked[0].first);
    *out = {};
    for (int i = 0; i < best->count; i++) {
        const double log_prob = ranked[i].first - ranked[0].first - std::log(total);
        const double prob = std::exp(log_prob);
        out->entropy -= prob * log_prob;
        if (i < 5 && prob > least) {
            out->ids[out->count] = ranked[i].second;
            out->probs[out->count++] = prob;
        }
    }
}

EXPORTED double localspec_uniform(uint64_t counter) { return uniform(counter); }

EXPORTED int32_t localspec_draw(const int32_t* ids, const float* logits, int32_t count,
                                uint64_t counter, double temperature) {
    const auto candidate = [&](size_t i) { return Candidate{ids[i], logits[i], 0}; };
    return draw(count, candidate, counter, temperature);
}

// Samples at the root, moves to the child that holds the sampled token, and repeats until there is
// none. Parents come before their children. Writes each row that it visits to `path` and the token
// sampled there to `sampled`, and gives their number, or 0 if a row had no usable logit.
EXPORTED int32_t localspec_walk_tree(const SamplingParams* params, uint64_t counter,
                                     const float* rows, int32_t size, bool has_ids,
                                     const int32_t* tokens, const int32_t* parents, int32_t n_rows,
                                     int32_t* path, int32_t* sampled) {
    const size_t stride = has_ids ? 2 * size : size;
    int32_t count = 0;
    for (int32_t row = 0; row < n_rows; counter += uint64_t(1) << 32) {
        const int32_t token = sample(*params, counter, rows + row * stride, size, has_ids);
        if (token < 0) return 0;
        path[count] = row;
        sampled[count++] = token;
        const int32_t parent = row++;
        while (row < n_rows && (parents[row] != parent || tokens[row] != token)) row++;
    }
    return count;
}

}  // namespace localspec
