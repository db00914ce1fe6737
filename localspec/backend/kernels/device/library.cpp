// What Python needs of the library, whether or not the kernels are used.
#include "exported.h"
#include "ggml-rpc.h"
#include "imports.h"

namespace localspec {

// Each must be given its address before anything else here is called.
EXPORTED Import* localspec_imports() { return Import::first; }

// ggml's own RPC back end is built into this library, as no prebuilt llama.cpp has it.
EXPORTED ggml_backend_reg_t localspec_rpc() { return ggml_backend_rpc_reg(); }

}  // namespace localspec
