// Two methods of a llama.cpp backend sampler that samples nothing, but adds one top-k over all
// output rows to the graph.
//
// llama.cpp leaves the logits on their device only if every sequence has a sampler, which it then
// applies once for each output that the sequence might have. Its own top-k would therefore add
// thousands of nodes, and methods in Python would wait for the GIL as often.
#include <cstdint>

#include "../exported.h"
#include "ggml.h"

namespace localspec {

// As in `backend/context/top_k.py`. The tensors are those of the graph that was built last.
struct TopK {
    int64_t count, rows;
    ggml_tensor *whole, *best;
};

// The layouts of `llama_sampler`, and of the start of `llama_sampler_data`.
struct Sampler {
    const void* methods;
    TopK* top_k;
};
struct Sampled {
    ggml_tensor* logits;
};

EXPORTED void localspec_top_k_reset(Sampler* sampler) { sampler->top_k->whole = nullptr; }

EXPORTED void localspec_top_k_apply(Sampler* sampler, ggml_context* context, ggml_cgraph* graph,
                                    Sampled* sampled) {
    TopK& own = *sampler->top_k;
    // In a pass this is a row of the padded logits. Otherwise llama.cpp is counting our nodes.
    const ggml_tensor* padded = sampled->logits->view_src;
    sampled->logits = nullptr;
    if (own.whole || !padded) return;
    own.whole = padded->src[0];
    own.rows = own.whole->ne[1];
    ggml_tensor* ids = ggml_top_k(context, own.whole, int(own.count));
    ggml_tensor* singly = ggml_reshape_3d(context, own.whole, 1, own.whole->ne[0], own.rows);
    ggml_tensor* logits = ggml_get_rows(context, singly, ids);
    // A row's logits and then their ids, so that one round trip fetches both.
    own.best = ggml_concat(context, ggml_reshape_2d(context, logits, own.count, own.rows),
                           ggml_cast(context, ids, GGML_TYPE_F32), 0);
    ggml_set_output(own.best);
    ggml_build_forward_expand(graph, own.best);
}

}  // namespace localspec
