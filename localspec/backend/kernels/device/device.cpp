// The ggml device, and the functions that Python calls.
//
// It is an accelerator, so llama.cpp offers it each weight that stays on the CPU, and adds it to
// every context. Activations and the cache stay in the CPU's buffers, which both then share.
#include <cstring>

#include "../ops/sets.h"
#include "buffers.h"
#include "exported.h"
#include "ggml-backend-impl.h"
#include "pass.h"

namespace localspec {
namespace {

ggml_backend_reg registry;
ggml_backend_device device;

// ggml asks a back end's device what it supports, and that differs between contexts. So each has a
// copy of the device. One that is not to use the kernels supports nothing.
struct ContextDevice : ggml_backend_device {
    const bool is_used = settings;
    const GpuPrefill prefill = settings ? settings->prefill : GpuPrefill{};

    ContextDevice() : ggml_backend_device(device) {
        iface.supports_op = [](ggml_backend_dev_t given, const ggml_tensor* op) {
            const auto& own = *static_cast<ContextDevice*>(given);
            return own.is_used && Pass::supports(op) && !own.prefill.takes(op);
        };
    }
};

constexpr auto name = [](auto) { return "localspec"; };

bool is_loading() { return settings && settings->loading; }

Pass* pass_of(ggml_backend_t backend) { return static_cast<Pass*>(backend->context); }

// Only matrices are worth taking: a norm's weights or an embedding table are read where they lie.
bool takes_weights(const ggml_tensor* op) {
    if (op->op != GGML_OP_MUL_MAT && op->op != GGML_OP_MUL_MAT_ID) return false;
    const bool taken = Pass::supports(op);
    settings->offered += ggml_nbytes(op->src[0]);
    settings->taken += taken ? ggml_nbytes(op->src[0]) : 0;
    if (taken) expect_from_file(op->src[0]->name);
    return taken;
}

ggml_backend_t start_backend(ggml_backend_dev_t, const char*) {
    static ggml_guid guid = {'l', 'o', 'c', 'a', 'l', 's', 'p', 'e', 'c'};
    ggml_backend_i methods = {};
    methods.get_name = name;
    methods.free = [](ggml_backend_t backend) {
        delete pass_of(backend);
        delete static_cast<ContextDevice*>(backend->device);
        delete backend;
    };
    methods.graph_compute = [](ggml_backend_t backend, ggml_cgraph* graph) {
        return pass_of(backend)->run(graph);
    };
    methods.graph_optimize = [](ggml_backend_t backend, ggml_cgraph* graph, auto) {
        pass_of(backend)->reorder(graph);
    };
    return new ggml_backend{&guid, methods, new ContextDevice,
                            new Pass(settings ? *settings : Settings{})};
}

void* find_function(ggml_backend_reg_t, const char* wanted) {
    const ggml_backend_set_n_threads_t set_threads = [](ggml_backend_t backend, int threads) {
        // llama.cpp calls this before each pass, on the thread that runs it.
        pass_of(backend)->threads = unpacking_threads = threads;
    };
    const ggml_backend_set_abort_callback_t set_abort =
        [](ggml_backend_t backend, ggml_abort_callback callback, void* data) {
            pass_of(backend)->is_aborted = callback;
            pass_of(backend)->abort_data = data;
        };
    if (!strcmp(wanted, "ggml_backend_set_n_threads")) return reinterpret_cast<void*>(set_threads);
    if (!strcmp(wanted, "ggml_backend_set_abort_callback"))
        return reinterpret_cast<void*>(set_abort);
    return nullptr;
}

void register_device() {
    ggml_backend_device_i methods = {};
    methods.get_name = methods.get_description = name;
    methods.get_memory = [](auto, size_t* free, size_t* total) { *free = *total = 0; };
    methods.get_type = [](auto) { return GGML_BACKEND_DEVICE_TYPE_ACCEL; };
    methods.get_props = [](auto, ggml_backend_dev_props* props) {
        *props = {};
        props->name = props->description = name(0);
        props->type = GGML_BACKEND_DEVICE_TYPE_ACCEL;
        props->caps.mmap_support = true;
    };
    methods.init_backend = start_backend;
    // llama.cpp gives no weights to an accelerator whose buffers are the CPU's.
    methods.get_buffer_type = [](auto) {
        return is_loading() ? weights_type(&device) : ggml_backend_cpu_buffer_type();
    };
    methods.supports_op = [](auto, const ggml_tensor* op) {
        return is_loading() ? takes_weights(op) : Pass::supports(op);
    };
    methods.supports_buft = [](auto, ggml_backend_buffer_type_t type) {
        return is_weights_type(type) || ggml_backend_buft_is_host(type);
    };
    device = {methods, &registry, nullptr};
    registry = {
        GGML_BACKEND_API_VERSION,
        {name, [](auto) -> size_t { return 1; }, [](auto, auto) { return &device; }, find_function},
        nullptr};
    ggml_backend_register(&registry);
}

}  // namespace

// The names of the instruction sets that this processor runs, the fastest first; then null.
EXPORTED const char* localspec_set_name(size_t index) {
    const std::vector<NamedSet> sets = usable_sets();
    return index < sets.size() ? sets[index].name : nullptr;
}

// Call once, with the index of one of those.
EXPORTED void localspec_register(size_t index) {
    kernels = usable_sets()[index].kernels;
    register_device();
}

EXPORTED void localspec_steer(Settings* given) { settings = given; }

}  // namespace localspec
