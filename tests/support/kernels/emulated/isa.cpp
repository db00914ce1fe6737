// Replaces `cpu/ops/isa.cpp` in a driver that has one emulated instruction set.
#include "cpu/ops/isa.h"

#define QUOTED(name) #name
#define NAME_OF(name) QUOTED(name)

namespace localspec {

extern const InstructionSet ISA;

std::vector<NamedIsa> usable_isas() { return {{NAME_OF(ISA), &ISA}}; }

}  // namespace localspec
