#include "sets.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif !defined(__APPLE__)
#include <sys/auxv.h>
#endif

namespace localspec {

#ifdef __x86_64__
extern const InstructionSet avx2, avx_vnni, avx512_vnni;

std::vector<NamedSet> usable_sets() {
    // Not every compiler's `__builtin_cpu_supports` knows F16C and AVX-VNNI.
    unsigned a, b, c, d;
    const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && c >> 29 & 1;
    const bool vnni = __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
    if (!(f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))) return {};
    std::vector<NamedSet> sets;
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq")) {
        sets.push_back({"avx512_vnni", &avx512_vnni});
    }
    if (vnni) sets.push_back({"avx_vnni", &avx_vnni});
    sets.push_back({"avx2", &avx2});
    return sets;
}
#else
extern const InstructionSet neon_dot;

std::vector<NamedSet> usable_sets() {
#ifdef __APPLE__
    // Every Mac with an Arm processor has it.
    const bool dot = true;
#else
    const bool dot = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#endif
    if (!dot) return {};
    return {{"neon_dot", &neon_dot}};
}
#endif

}  // namespace localspec
