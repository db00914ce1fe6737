// The ggml device, and the functions that Python calls.
//
// It is an accelerator, so llama.cpp offers it each weight that stays on the CPU, and adds it to
// every context. Activations and the cache stay in the CPU's buffers, which both then share.
#include <cstring>

#include "../cpu/ops/isa.h"
#include "../exported.h"
#include "buffers.h"
#include "ggml-backend-impl.h"
#include "graph_executor.h"
#include "views.h"

namespace localspec {
namespace {

ggml_backend_reg registry;
ggml_backend_device device;

// ggml asks a back end's device what it supports, and that differs between contexts. So each
// context has a copy of the device. The copy of a context that does not use the kernels supports
// nothing.
struct ContextDevice : ggml_backend_device {
    const bool is_used = device_params;
    Hybrid* const hybrid = device_params ? device_params->hybrid : nullptr;
    const GpuPrefill prefill = device_params ? device_params->prefill : GpuPrefill{};

    ContextDevice() : ggml_backend_device(device) {
        iface.supports_op = [](ggml_backend_dev_t given, const ggml_tensor* op) {
            const auto& own = *static_cast<ContextDevice*>(given);
            if (own.hybrid && !computes_nothing(op) && own.hybrid->inspect(op)) return true;
            return own.is_used && GraphExecutor::supports(op) && !own.prefill.takes(op);
        };
    }
};

constexpr auto name = [](auto) { return "localspec"; };

bool is_loading() { return device_params && device_params->loading; }

GraphExecutor* executor_of(ggml_backend_t backend) {
    return static_cast<GraphExecutor*>(backend->context);
}

// Only matrices are worth packing. A norm's weights or an embedding table are read in place.
bool takes_weights(const ggml_tensor* op) {
    if (op->op != GGML_OP_MUL_MAT && op->op != GGML_OP_MUL_MAT_ID) return false;
    const bool taken = GraphExecutor::supports(op);
    device_params->offered += ggml_nbytes(op->src[0]);
    device_params->taken += taken ? ggml_nbytes(op->src[0]) : 0;
    if (taken) expect_from_file(op->src[0]->name);
    return taken;
}

ggml_backend_t start_backend(ggml_backend_dev_t, const char*) {
    static ggml_guid guid = {'l', 'o', 'c', 'a', 'l', 's', 'p', 'e', 'c'};
    ggml_backend_i methods = {};
    methods.get_name = name;
    methods.free = [](ggml_backend_t backend) {
        delete executor_of(backend);
        delete static_cast<ContextDevice*>(backend->device);
        delete backend;
    };
    methods.graph_compute = [](ggml_backend_t backend, ggml_cgraph* graph) {
        return executor_of(backend)->run(graph);
    };
    methods.graph_optimize = [](ggml_backend_t backend, ggml_cgraph* graph, auto) {
        executor_of(backend)->reorder(graph);
    };
    return new ggml_backend{&guid, methods, new ContextDevice,
                            new GraphExecutor(device_params ? *device_params : DeviceParams{})};
}

void* find_function(ggml_backend_reg_t, const char* wanted) {
    const ggml_backend_set_n_threads_t set_threads = [](ggml_backend_t backend, int threads) {
        // llama.cpp calls this before each pass, on the thread that runs it.
        executor_of(backend)->threads = unpacking_threads = threads;
    };
    const ggml_backend_set_abort_callback_t set_abort =
        [](ggml_backend_t backend, ggml_abort_callback callback, void* data) {
            executor_of(backend)->is_aborted = callback;
            executor_of(backend)->abort_data = data;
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
        return is_loading() ? takes_weights(op) : GraphExecutor::supports(op);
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

// The name of a supported instruction set, the fastest first. It is null past the last.
EXPORTED const char* localspec_isa_name(size_t index) {
    const std::vector<NamedIsa> isas = usable_isas();
    return index < isas.size() ? isas[index].name : nullptr;
}

// Registers the device. Call it once, with the index of an instruction set.
EXPORTED void localspec_register(size_t index) {
    kernels = usable_isas()[index].kernels;
    register_device();
}

EXPORTED void localspec_set_params(DeviceParams* given) { device_params = given; }

}  // namespace localspec
