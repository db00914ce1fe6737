// Runs single operations on one instruction set, without ggml's libraries, so that it can be
// cross-compiled and emulated. `driver.py` describes what it reads and writes.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <string>
#include <thread>

#include "ops/attentions.h"
#include "ops/products.h"
#include "ops/sets.h"

using namespace localspec;

namespace {

// Each tensor's bytes are a heap block of their own, so that a sanitizer sees any overrun.
using Bytes = std::vector<uint8_t>;

int64_t number() {
    int64_t value = -1;
    return fread(&value, sizeof value, 1, stdin) == 1 ? value : -1;
}

bool read_tensor(ggml_tensor& tensor, Bytes& bytes) {
    const int64_t type = number();
    if (type < 0) return false;
    tensor.type = ggml_type(type);
    for (int64_t& length : tensor.ne) length = number();
    for (size_t& stride : tensor.nb) stride = number();
    bytes = Bytes(number());
    tensor.data = bytes.data();
    return fread(bytes.data(), 1, bytes.size(), stdin) == bytes.size();
}

void reply(const Bytes& bytes) {
    const int64_t size = bytes.size();
    fwrite(&size, sizeof size, 1, stdout);
    fwrite(bytes.data(), 1, bytes.size(), stdout);
    fflush(stdout);
}

void serve(const InstructionSet& set, Team& team) {
    enum { MUL_MAT, MUL_MAT_ID, ATTENTION, ROUND_TRIP };
    Products products(set);
    Attentions attentions(set);
    for (int64_t kind; (kind = number()) >= 0;) {
        ggml_tensor op = {}, sources[6] = {};
        Bytes result, inputs[6];
        for (int i = 0; i < 3; i++) op.op_params[i] = int32_t(number());
        read_tensor(op, result);
        for (int i = 0; i < 6; i++)
            op.src[i] = read_tensor(sources[i], inputs[i]) ? &sources[i] : nullptr;
        if (kind == ATTENTION) {
            attentions.forget_masks();
            if (Attentions::supports(&op)) attentions.run(team, &op);
            reply(result);
            continue;
        }
        const Matrices matrices(set, &sources[0]);
        Bytes packed(matrices.packed_size(), 0xff);
        matrices.pack(team, inputs[0].data(), packed.data());
        sources[0].data = packed.data();
        op.op = kind == MUL_MAT ? GGML_OP_MUL_MAT : GGML_OP_MUL_MAT_ID;
        if (ggml_tensor* const ops[] = {&op}; kind == ROUND_TRIP) {
            matrices.unpack(team, packed.data(), op.op_params[0], result.size(), result.data());
        } else {
            products.run(team, ops);
        }
        reply(result);
    }
}

}  // namespace

// The arguments are the instruction set and the number of threads.
int main(int, char** arguments) {
    for (const NamedSet& set : usable_sets()) {
        if (std::string(set.name) != arguments[1]) continue;
        Team team(atoi(arguments[2]));
        std::deque<std::thread> helpers;
        for (int member = 1; member < team.size(); member++)
            helpers.emplace_back(&Team::help, &team, member);
        serve(*set.kernels, team);
        team.dismiss();
        for (std::thread& helper : helpers) helper.join();
        return 0;
    }
    fprintf(stderr, "This processor does not run %s.\n", arguments[1]);
    return 1;
}
