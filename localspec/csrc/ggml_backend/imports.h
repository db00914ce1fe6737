// The functions that this library takes from ggml. The build includes this before all else.
//
// The library is linked to no llama.cpp, so that it fits one from any compiler: Python looks these
// up in the copy that it has loaded. A function that is missing here is an error at the link.
#pragma once

#include <algorithm>
#include <cstddef>
#include <utility>

namespace localspec {

// As in `backend/kernels/library.py`. Those that the code uses form a list as the library loads.
struct Import {
    static inline Import* first = nullptr;
    explicit Import(const char* name) : name(name), next(std::exchange(first, this)) {}

    const char* name;
    void* address = nullptr;
    Import* next;
};

template <size_t Size>
struct ImportName {
    constexpr ImportName(const char (&given)[Size]) { std::copy_n(given, Size, text); }
    char text[Size];
};

template <ImportName name>
inline Import import_of(name.text);

}  // namespace localspec

#define IMPORTED(name) reinterpret_cast<decltype(&name)>(localspec::import_of<#name>.address)

// A name is defined after the header that declares it, and before those whose code calls it.
// clang-format off
#include "ggml.h"
#define ggml_abort IMPORTED(ggml_abort)
#define ggml_blck_size IMPORTED(ggml_blck_size)
#define ggml_build_forward_expand IMPORTED(ggml_build_forward_expand)
#define ggml_cast IMPORTED(ggml_cast)
#define ggml_concat IMPORTED(ggml_concat)
#define ggml_custom_4d IMPORTED(ggml_custom_4d)
#define ggml_free IMPORTED(ggml_free)
#define ggml_get_name IMPORTED(ggml_get_name)
#define ggml_get_rows IMPORTED(ggml_get_rows)
#define ggml_graph_add_node IMPORTED(ggml_graph_add_node)
#define ggml_graph_clear IMPORTED(ggml_graph_clear)
#define ggml_graph_n_nodes IMPORTED(ggml_graph_n_nodes)
#define ggml_graph_nodes IMPORTED(ggml_graph_nodes)
#define ggml_graph_overhead_custom IMPORTED(ggml_graph_overhead_custom)
#define ggml_guid_matches IMPORTED(ggml_guid_matches)
#define ggml_init IMPORTED(ggml_init)
#define ggml_is_contiguously_allocated IMPORTED(ggml_is_contiguously_allocated)
#define ggml_is_empty IMPORTED(ggml_is_empty)
#define ggml_is_quantized IMPORTED(ggml_is_quantized)
#define ggml_nbytes IMPORTED(ggml_nbytes)
#define ggml_nelements IMPORTED(ggml_nelements)
#define ggml_new_graph_custom IMPORTED(ggml_new_graph_custom)
#define ggml_new_tensor_4d IMPORTED(ggml_new_tensor_4d)
#define ggml_op_name IMPORTED(ggml_op_name)
#define ggml_reshape_2d IMPORTED(ggml_reshape_2d)
#define ggml_reshape_3d IMPORTED(ggml_reshape_3d)
#define ggml_set_name IMPORTED(ggml_set_name)
#define ggml_set_output IMPORTED(ggml_set_output)
#define ggml_tensor_overhead IMPORTED(ggml_tensor_overhead)
#define ggml_top_k IMPORTED(ggml_top_k)
#define ggml_type_name IMPORTED(ggml_type_name)

#include "ggml-backend.h"
#define ggml_backend_alloc_buffer IMPORTED(ggml_backend_alloc_buffer)
#define ggml_backend_buffer_clear IMPORTED(ggml_backend_buffer_clear)
#define ggml_backend_buffer_free IMPORTED(ggml_backend_buffer_free)
#define ggml_backend_buffer_get_base IMPORTED(ggml_backend_buffer_get_base)
#define ggml_backend_buffer_get_size IMPORTED(ggml_backend_buffer_get_size)
#define ggml_backend_buft_alloc_buffer IMPORTED(ggml_backend_buft_alloc_buffer)
#define ggml_backend_buft_get_alignment IMPORTED(ggml_backend_buft_get_alignment)
#define ggml_backend_buft_get_alloc_size IMPORTED(ggml_backend_buft_get_alloc_size)
#define ggml_backend_buft_get_max_size IMPORTED(ggml_backend_buft_get_max_size)
#define ggml_backend_buft_is_host IMPORTED(ggml_backend_buft_is_host)
#define ggml_backend_cpu_buffer_type IMPORTED(ggml_backend_cpu_buffer_type)
#define ggml_backend_dev_backend_reg IMPORTED(ggml_backend_dev_backend_reg)
#define ggml_backend_dev_description IMPORTED(ggml_backend_dev_description)
#define ggml_backend_dev_init IMPORTED(ggml_backend_dev_init)
#define ggml_backend_dev_memory IMPORTED(ggml_backend_dev_memory)
#define ggml_backend_dev_name IMPORTED(ggml_backend_dev_name)
#define ggml_backend_get_default_buffer_type IMPORTED(ggml_backend_get_default_buffer_type)
#define ggml_backend_get_device IMPORTED(ggml_backend_get_device)
#define ggml_backend_graph_compute_async IMPORTED(ggml_backend_graph_compute_async)
#define ggml_backend_reg_dev_get IMPORTED(ggml_backend_reg_dev_get)
#define ggml_backend_reg_get_proc_address IMPORTED(ggml_backend_reg_get_proc_address)
#define ggml_backend_register IMPORTED(ggml_backend_register)
#define ggml_backend_synchronize IMPORTED(ggml_backend_synchronize)
#define ggml_backend_tensor_get IMPORTED(ggml_backend_tensor_get)
#define ggml_backend_tensor_get_2d IMPORTED(ggml_backend_tensor_get_2d)
#define ggml_backend_tensor_memset IMPORTED(ggml_backend_tensor_memset)
#define ggml_backend_tensor_set IMPORTED(ggml_backend_tensor_set)
#define ggml_backend_tensor_set_2d IMPORTED(ggml_backend_tensor_set_2d)

#include "ggml-cpu.h"
#define ggml_graph_compute IMPORTED(ggml_graph_compute)
#define ggml_graph_plan IMPORTED(ggml_graph_plan)
#define ggml_threadpool_free IMPORTED(ggml_threadpool_free)
#define ggml_threadpool_new IMPORTED(ggml_threadpool_new)

#include "ggml-backend-impl.h"
#define ggml_backend_buffer_copy_tensor IMPORTED(ggml_backend_buffer_copy_tensor)
#define ggml_backend_buffer_init IMPORTED(ggml_backend_buffer_init)
#define ggml_op_alloc_size_may_expand IMPORTED(ggml_op_alloc_size_may_expand)

#include "ggml-impl.h"
#define ggml_log_internal IMPORTED(ggml_log_internal)
// clang-format on
