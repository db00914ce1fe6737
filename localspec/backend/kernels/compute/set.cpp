// Compiled once for each instruction set, with its flags, SET as its name and SET_<name> defined.
// All else here has internal linkage, so that no other set can come to run this one's code.
#include "attention.h"
#include "formats.h"
#include "product.h"

namespace localspec {
namespace {

constexpr Format FORMATS[] = {
    FORMAT<Q4_0>,   FORMAT<Q5_0>,   FORMAT<Q8_0>,  FORMAT<Q4_K>, FORMAT<Q5_K>, FORMAT<Q6_K>,
    FORMAT<IQ4_NL>, FORMAT<IQ4_XS>, FORMAT<MXFP4>, FORMAT<F16>,  FORMAT<BF16>, FORMAT<F32>,
};

}  // namespace

extern const InstructionSet SET = {
    .formats = FORMATS,
    .format_count = sizeof FORMATS / sizeof(Format),
    .attention_scratch = attention_scratch,
    .score = score_piece,
    .weigh = weigh_query,
    .sum = sum_piece,
    .revise = revise_anchors,
    .finish = write_averages,
};

}  // namespace localspec
