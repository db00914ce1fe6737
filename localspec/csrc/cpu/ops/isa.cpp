#include "isa.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(_WIN32)
#include <windows.h>
#elif defined(__aarch64__) && !defined(__APPLE__)
#include <sys/auxv.h>
#endif

namespace localspec {

#ifdef __x86_64__
extern const InstructionSet avx2, avx_vnni, avx512_vnni;

// `__builtin_cpu_supports` needs a table from the compiler's runtime, which not every toolchain
// links or fills, and not every compiler's knows F16C and AVX-VNNI.
namespace {

// All zero if the processor lacks the leaf.
struct Leaf {
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    Leaf(unsigned leaf, unsigned subleaf) {
        __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
    }
};

bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// The registers that the system saves when it switches threads.
unsigned saved_registers() {
    unsigned low, high;
    asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

}  // namespace

std::vector<NamedIsa> usable_isas() {
    constexpr unsigned YMM = 0x06, ZMM = 0xe6, AVX_VNNI = 1 << 4;
    const Leaf basic(1, 0), extended(7, 0), further(7, 1);
    if (!has_all(basic.ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return {};
    if (!has_all(saved_registers(), YMM) || !has_all(extended.ebx, bit_AVX2)) return {};
    std::vector<NamedIsa> isas;
    if (has_all(saved_registers(), ZMM) && has_all(extended.ecx, bit_AVX512VNNI) &&
        has_all(extended.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512VL | bit_AVX512DQ)) {
        isas.push_back({"avx512_vnni", &avx512_vnni});
    }
    if (has_all(further.eax, AVX_VNNI)) isas.push_back({"avx_vnni", &avx_vnni});
    isas.push_back({"avx2", &avx2});
    return isas;
}
#elif defined(__aarch64__)
extern const InstructionSet neon_dot;

std::vector<NamedIsa> usable_isas() {
#if defined(__APPLE__)
    // Every Mac with an Arm processor has it.
    const bool dot = true;
#elif defined(_WIN32)
    // PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE, which older headers lack.
    const bool dot = IsProcessorFeaturePresent(43);
#else
    const bool dot = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#endif
    if (!dot) return {};
    return {{"neon_dot", &neon_dot}};
}
#else
std::vector<NamedIsa> usable_isas() { return {}; }
#endif

}  // namespace localspec
