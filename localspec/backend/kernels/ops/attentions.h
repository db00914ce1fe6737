// FLASH_ATTN_EXT: finds the cells that each tile of rows sees, and shares out the work.
#pragma once

#include <unordered_map>

#include "../compute/interface.h"
#include "scratch.h"
#include "team.h"

namespace localspec {

class Attentions {
  public:
    explicit Attentions(const InstructionSet& set) : set_(set) {}

    static bool supports(const ggml_tensor* op);
    void run(Team& team, const ggml_tensor* op);
    // Layers share what was read from their mask. Call this when the masks may have changed.
    void forget_masks() { views_.clear(); }

  private:
    // Rows of one slice of the batch. `bias` has a row's mask for the cells after the shared ones.
    struct Tile {
        int slice, first, height, shared;
        std::vector<int32_t> cells;
        std::vector<float> bias;
    };
    struct View {
        const ggml_tensor *mask, *cell_list;
        int height;
        std::vector<Tile> tiles;
    };

    // Some queries of some heads, from `top` on, with what their `attention` points to.
    struct Job {
        Attention attention;
        int top;
        Query queries[MOST_QUERIES];
        float peaks[MOST_HEADS];
    };

    void attend(const Attention& attention, uint8_t* scratch) const;
    void attend_in_pieces(Team& team);
    const std::vector<Tile>& tiles_of(const ggml_tensor* op, int height);
    static Tile read_mask(const ggml_tensor* op, int slice, int first, int height);

    const InstructionSet& set_;
    std::vector<View> views_;
    // By the address of each layer's values.
    std::unordered_map<const void*, std::vector<std::atomic<float>>> last_peaks_;
    // The jobs whose cells are in pieces, and those of them that must be summed again.
    std::vector<Job> jobs_;
    std::vector<int> revised_;
    // For each member, or for each of `jobs_`.
    std::vector<Scratch> scratch_;
};

}  // namespace localspec
