// The instruction sets in this build.
#pragma once

#include <vector>

#include "../compute/interface.h"

namespace localspec {

struct NamedSet {
    const char* name;
    const InstructionSet* kernels;
};

// Those that this processor runs, the fastest first.
std::vector<NamedSet> usable_sets();

}  // namespace localspec
