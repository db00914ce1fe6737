// Run-time detection of the instruction sets that this build has kernels for.
#pragma once

#include <vector>

#include "../compute/interface.h"

namespace localspec {

struct NamedIsa {
    const char* name;
    const InstructionSet* kernels;
};

// The instruction sets that this processor supports, the fastest first.
std::vector<NamedIsa> usable_isas();

}  // namespace localspec
