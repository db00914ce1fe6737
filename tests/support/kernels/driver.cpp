// Runs single operations on one instruction set, without ggml's libraries, so that it can be
// cross-compiled and emulated. `driver.py` describes what it reads and writes.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <string>
#include <thread>

#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#endif

#include "cpu/ops/flash_attn.h"
#include "cpu/ops/gated_delta_net.h"
#include "cpu/ops/isa.h"
#include "cpu/ops/mul_mat.h"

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

// Runs one sequence's tokens as a tree in which each has `arity` children, and accepts the path to
// the last. With 0 they are appended. The states in `src[5]` are updated.
void run_delta_net(const InstructionSet& isa, ThreadTeam& team, const ggml_tensor& op, int arity) {
    Trees trees = {arity ? int(op.src[0]->ne[2]) : 0, {}};
    for (int t = 0; t < trees.size; t++) trees.parents.push_back(t ? (t - 1) / arity : -1);
    std::vector<int32_t> path;
    for (int t = trees.size - 1; t >= 0; t = trees.parents[t]) path.insert(path.begin(), t);
    std::vector<Scratch> scratch;
    GatedDeltaNetOp layer(isa, op.src[5]);
    layer.run(team, &op, 0, trees, scratch);
    layer.accept(0, path);
    layer.flush();
}

void serve(const InstructionSet& isa, ThreadTeam& team) {
    enum { MUL_MAT, MUL_MAT_ID, ATTENTION, ROUND_TRIP, DELTA_NET };
    MulMatOp mul_mat(isa);
    FlashAttnOp flash_attn(isa);
    for (int64_t kind; (kind = number()) >= 0;) {
        ggml_tensor op = {}, sources[6] = {};
        Bytes result, inputs[6];
        for (int i = 0; i < 3; i++) op.op_params[i] = int32_t(number());
        read_tensor(op, result);
        for (int i = 0; i < 6; i++)
            op.src[i] = read_tensor(sources[i], inputs[i]) ? &sources[i] : nullptr;
        if (kind == ATTENTION) {
            flash_attn.clear_mask_cache();
            if (FlashAttnOp::supports(&op)) flash_attn.run(team, &op);
            reply(result);
            continue;
        }
        if (kind == DELTA_NET) {
            run_delta_net(isa, team, op, op.op_params[0]);
            result.insert(result.end(), inputs[5].begin(), inputs[5].end());
            reply(result);
            continue;
        }
        const PackedTensor matrices(isa, &sources[0]);
        Bytes packed(matrices.packed_size(), 0xff);
        matrices.pack(team, inputs[0].data(), packed.data());
        sources[0].data = packed.data();
        op.op = kind == MUL_MAT ? GGML_OP_MUL_MAT : GGML_OP_MUL_MAT_ID;
        if (ggml_tensor* const ops[] = {&op}; kind == ROUND_TRIP) {
            matrices.unpack(team, packed.data(), op.op_params[0], result.size(), result.data());
        } else {
            mul_mat.run(team, ops);
        }
        reply(result);
    }
}

}  // namespace

// The arguments are the instruction set and the number of threads.
int main(int, char** arguments) {
#ifdef _WIN32
    // The streams start as text, in which line ends are rewritten and byte 26 ends the input.
    for (FILE* stream : {stdin, stdout}) _setmode(_fileno(stream), _O_BINARY);
#endif
    for (const NamedIsa& isa : usable_isas()) {
        if (std::string(isa.name) != arguments[1]) continue;
        ThreadTeam team(atoi(arguments[2]));
        std::deque<std::thread> workers;
        for (int thread = 1; thread < team.size(); thread++)
            workers.emplace_back(&ThreadTeam::run_worker, &team, thread);
        serve(*isa.kernels, team);
        team.stop_workers();
        for (std::thread& worker : workers) worker.join();
        return 0;
    }
    fprintf(stderr, "This processor does not run %s.\n", arguments[1]);
    return 1;
}
