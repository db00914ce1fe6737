// The entry points that Python needs whether or not the kernels are used.
#include "../exported.h"
#include "ggml-rpc.h"
#include "imports.h"

namespace localspec {

// Python must fill in the address of each import before it calls anything else.
EXPORTED Import* localspec_imports() { return Import::first; }

// ggml's own RPC back end is built into this library, as no prebuilt llama.cpp has it.
EXPORTED ggml_backend_reg_t localspec_rpc() { return ggml_backend_rpc_reg(); }

}  // namespace localspec
