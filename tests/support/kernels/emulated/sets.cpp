// Stands in for `ops/sets.cpp` in a driver that has one emulated set.
#include "ops/sets.h"

#define QUOTED(name) #name
#define NAME_OF(name) QUOTED(name)

namespace localspec {

extern const InstructionSet SET;

std::vector<NamedSet> usable_sets() { return {{NAME_OF(SET), &SET}}; }

}  // namespace localspec
