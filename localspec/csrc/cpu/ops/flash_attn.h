// The FLASH_ATTN_EXT operation. It finds the KV cells that each tile of queries sees, and divides
// the work among threads.
#pragma once

#include <unordered_map>

#include "../compute/interface.h"
#include "scratch.h"
#include "thread_team.h"

namespace localspec {

class FlashAttnOp {
  public:
    enum Source { QUERIES, KEYS, VALUES, MASK, SINKS, CELL_LIST };
    // Minus infinity, as F16.
    static constexpr uint16_t MASKED = 0xfc00;

    explicit FlashAttnOp(const InstructionSet& isa) : isa_(isa) {}

    static bool supports(const ggml_tensor* op);
    void run(ThreadTeam& team, const ggml_tensor* op);
    // Layers share the tiles that were read from their mask. Call this when the masks may have
    // changed.
    void clear_mask_cache() { views_.clear(); }

  private:
    // Query rows of one slice of the batch. `bias` has each row's mask for the cells after the
    // shared ones.
    struct QueryTile {
        int slice, first, height, shared;
        std::vector<int32_t> cells;
        std::vector<float> bias;
    };
    struct View {
        const ggml_tensor *mask, *cell_list;
        int height;
        std::vector<QueryTile> tiles;
    };

    // One attention call, for the heads from `top` on, with the arrays that `attention` points to.
    struct Job {
        Attention attention;
        int top;
        Query queries[MAX_QUERIES];
        float peaks[MAX_HEADS];
    };

    void attend(const Attention& attention, uint8_t* scratch) const;
    void attend_in_splits(ThreadTeam& team);
    const std::vector<QueryTile>& tiles_of(const ggml_tensor* op, int height);
    static QueryTile read_mask(const ggml_tensor* op, int slice, int first, int height);

    const InstructionSet& isa_;
    std::vector<View> views_;
    // By the address of each layer's values.
    std::unordered_map<const void*, std::vector<std::atomic<float>>> last_peaks_;
    // The jobs whose cells are split among threads, and those of them that must be summed again.
    std::vector<Job> jobs_;
    std::vector<int> revised_;
    // One for each thread, or for each of `jobs_`.
    std::vector<Scratch> scratch_;
};

}  // namespace localspec
