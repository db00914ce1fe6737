// Stands in for the kernels of an instruction set that this processor lacks, as those take long to
// compile.
#include "cpu/compute/interface.h"

namespace localspec {

extern const InstructionSet ISA = {};

}  // namespace localspec
