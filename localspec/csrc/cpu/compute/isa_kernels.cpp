// The table of one instruction set's kernels. This file is compiled once for each set, with ISA as
// its name and ISA_<name> defined. Everything else here has internal linkage, so that the linker
// cannot give one set another's code.
#include "attention.h"
#include "delta_rule.h"
#include "formats/floats.h"
#include "formats/grids.h"
#include "formats/k_quants.h"
#include "formats/levels.h"
#include "formats/simple.h"
#include "product.h"

namespace localspec {
namespace {

constexpr Format FORMATS[] = {
    FORMAT<Q4_0>,  FORMAT<Q4_1>,    FORMAT<Q5_0>,    FORMAT<Q5_1>,   FORMAT<Q8_0>,  FORMAT<Q1_0>,
    FORMAT<Q2_0>,  FORMAT<TQ1_0>,   FORMAT<TQ2_0>,   FORMAT<Q2_K>,   FORMAT<Q3_K>,  FORMAT<Q4_K>,
    FORMAT<Q5_K>,  FORMAT<Q6_K>,    FORMAT<IQ4_NL>,  FORMAT<IQ4_XS>, FORMAT<MXFP4>, FORMAT<NVFP4>,
    FORMAT<IQ1_S>, FORMAT<IQ1_M>,   FORMAT<IQ2_XXS>, FORMAT<IQ2_XS>, FORMAT<IQ2_S>, FORMAT<IQ3_XXS>,
    FORMAT<IQ3_S>, FORMAT<F8_E4M3>, FORMAT<F16>,     FORMAT<BF16>,   FORMAT<F32>,
};

}  // namespace

extern const InstructionSet ISA = {
    .formats = FORMATS,
    .format_count = sizeof FORMATS / sizeof(Format),
    .attention_scratch = attention_scratch,
    .score = score_split,
    .softmax = softmax_query,
    .sum = sum_split,
    .revise = revise_anchors,
    .finish = write_averages,
    .delta_rule = apply_delta_rule,
};

}  // namespace localspec
