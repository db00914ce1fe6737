// Finds the tokens that followed earlier occurrences of a sequence's last few tokens.
#include <algorithm>
#include <cstdint>
#include <unordered_map>
#include <utility>
#include <vector>

#include "exported.h"

namespace localspec {

// As in `backend/step/ngram.py`. The token followed `count` of the `total` occurrences that were
// found, and the longest of those matches `length` tokens.
struct Continuation {
    int32_t token, length, count, total;
};

class NgramIndex {
  public:
    void append(int32_t token) {
        const int32_t end = int32_t(corpus.size());
        for (Table& table : tables) {
            int32_t earlier = 0;
            if (end >= table.n) {
                earlier = std::exchange(table.latest[hash(corpus.data() + end, table.n)], end);
            }
            table.earlier.push_back(earlier);
        }
        corpus.push_back(token);
    }

    // Uses the longest n-gram at the end of `suffix` that has occurred. The longest match is first.
    std::vector<Continuation> continuations(const int32_t* suffix, int32_t size) const {
        std::vector<Continuation> found;
        int32_t total = 0;
        for (const Table& table : tables) {
            if (total || size < table.n) continue;
            const auto latest = table.latest.find(hash(suffix + size, table.n));
            int32_t at = latest == table.latest.end() ? 0 : latest->second;
            for (; at && total < MAX_OCCURRENCES; at = table.earlier[at], total++) {
                int32_t length = 0;
                while (length < std::min({at, size, MAX_MATCH}) &&
                       corpus[at - 1 - length] == suffix[size - 1 - length]) {
                    length++;
                }
                auto same = std::find_if(found.begin(), found.end(), [&](const auto& each) {
                    return each.token == corpus[at];
                });
                if (same == found.end()) same = found.insert(same, {corpus[at], 0, 0, 0});
                same->length = std::max(same->length, length);
                same->count++;
            }
        }
        for (Continuation& each : found) each.total = total;
        std::stable_sort(found.begin(), found.end(), [](const auto& a, const auto& b) {
            return std::pair(a.length, a.count) > std::pair(b.length, b.count);
        });
        return found;
    }

  private:
    static constexpr int32_t MAX_OCCURRENCES = 6, MAX_MATCH = 24;

    // `latest` leads from an n-gram's hash to the last position that followed it, and `earlier`
    // from each such position to the one before, or to 0. A collision only gives a poor draft
    // token.
    struct Table {
        int32_t n;
        std::unordered_map<uint64_t, int32_t> latest = {};
        std::vector<int32_t> earlier = {};
    };

    static uint64_t hash(const int32_t* end, int32_t n) {
        uint64_t bits = 0;
        for (int32_t i = -n; i < 0; i++) bits = (bits + uint64_t(end[i]) + 1) * 0x9E3779B97F4A7C15;
        return bits;
    }

    std::vector<int32_t> corpus;
    Table tables[4] = {{10}, {4}, {2}, {1}};
};

EXPORTED NgramIndex* localspec_ngram_new() { return new NgramIndex; }

EXPORTED void localspec_ngram_free(NgramIndex* index) { delete index; }

EXPORTED void localspec_ngram_extend(NgramIndex* index, const int32_t* tokens, int32_t count) {
    for (int32_t i = 0; i < count; i++) index->append(tokens[i]);
}

// Writes up to `limit` continuations, and gives their number.
EXPORTED int32_t localspec_ngram_find(const NgramIndex* index, const int32_t* suffix, int32_t size,
                                      Continuation* out, int32_t limit) {
    const std::vector<Continuation> found = index->continuations(suffix, size);
    const int32_t count = std::min(int32_t(found.size()), limit);
    std::copy_n(found.begin(), count, out);
    return count;
}

}  // namespace localspec
