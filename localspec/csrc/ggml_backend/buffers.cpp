#include "buffers.h"

#include <cstring>
#include <set>
#include <string>

#include "../cpu/ops/packed_tensor.h"
#include "cpu_graph.h"
#include "ggml-backend-impl.h"
#include "pages.h"
#include "params.h"
#include "views.h"

namespace localspec {
namespace {

// A buffer starts at a huge page, and as much again follows it for the kernels' prefetching.
constexpr size_t HUGE_PAGE = 2 << 20, SLACK = 2 * HUGE_PAGE;

thread_local std::set<std::string> from_file;

uintptr_t round_up(uintptr_t x, size_t unit) { return (x + unit - 1) / unit * unit; }

void get_tensor(ggml_backend_buffer_t, const ggml_tensor* tensor, void* to, size_t offset,
                size_t size) {
    const ggml_tensor* whole = whole_of(tensor);
    auto* data = static_cast<uint8_t*>(whole->data);
    if (const PackedTensor matrices(*kernels, whole); matrices.format) {
        with_team(unpacking_threads, nullptr, [&](ThreadTeam& team) {
            matrices.unpack(team, data, tensor->view_offs + offset, size,
                            static_cast<uint8_t*>(to));
        });
    } else {
        memcpy(to, data + tensor->view_offs + offset, size);
    }
}

void set_tensor(ggml_backend_buffer_t buffer, ggml_tensor* tensor, const void* from, size_t offset,
                size_t size) {
    const ggml_tensor* whole = whole_of(tensor);
    auto* data = static_cast<uint8_t*>(whole->data);
    const PackedTensor matrices(*kernels, whole);
    if (!matrices.format) {
        memcpy(data + tensor->view_offs + offset, from, size);
        return;
    }
    std::vector<uint8_t> merged;
    if (size < matrices.plain_size()) {
        merged.resize(matrices.plain_size());
        get_tensor(buffer, whole, merged.data(), 0, merged.size());
        memcpy(merged.data() + tensor->view_offs + offset, from, size);
    }
    with_team(device_params ? device_params->threads : 1, nullptr, [&](ThreadTeam& team) {
        matrices.pack(team, merged.empty() ? static_cast<const uint8_t*>(from) : merged.data(),
                      data);
    });
    // The file's pages are released once they are packed, so that the weights are in memory only
    // once.
    if (device_params && device_params->loading && from_file.erase(tensor->name))
        release_pages(from, size);
}

void* base(ggml_backend_buffer_t buffer) {
    return reinterpret_cast<void*>(round_up(uintptr_t(buffer->context), HUGE_PAGE));
}

ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t size) {
    void* memory = map_pages(size + SLACK);
    if (!memory) return nullptr;
    ggml_backend_buffer_i methods = {};
    methods.free_buffer = [](ggml_backend_buffer_t b) { unmap_pages(b->context, b->size + SLACK); };
    methods.get_base = base;
    methods.set_tensor = set_tensor;
    methods.get_tensor = get_tensor;
    methods.clear = [](ggml_backend_buffer_t b, uint8_t value) { memset(base(b), value, b->size); };
    return ggml_backend_buffer_init(type, methods, memory, size);
}

}  // namespace

ggml_backend_buffer_type_t weights_type(ggml_backend_dev_t device) {
    static ggml_backend_buffer_type type = [&] {
        ggml_backend_buffer_type_i methods = {};
        methods.get_name = [](auto) { return "localspec"; };
        methods.alloc_buffer = allocate;
        methods.get_alignment = [](auto) -> size_t { return 64; };
        methods.get_alloc_size = [](auto, const ggml_tensor* tensor) {
            const PackedTensor matrices(*kernels, tensor);
            return matrices.format ? matrices.packed_size() : ggml_nbytes(tensor);
        };
        return ggml_backend_buffer_type{methods, device, nullptr};
    }();
    return &type;
}

bool is_weights_type(ggml_backend_buffer_type_t type) {
    return type->iface.alloc_buffer == allocate;
}

bool in_weights_buffer(const ggml_tensor* tensor) {
    const ggml_backend_buffer_t buffer = whole_of(tensor)->buffer;
    return buffer && is_weights_type(buffer->buft);
}

void expect_from_file(const char* name) { from_file.insert(name); }

}  // namespace localspec
