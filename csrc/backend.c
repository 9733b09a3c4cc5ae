/* Which back ends this processor can run. */
#include "backend.h"

#ifdef SWARM_X86
#include <cpuid.h>

/* The processor is asked directly, since __builtin_cpu_supports denies every feature in a library that zig links. */
typedef struct {
    int avx2, avx512;
} x86_features;

static int has_all(uint32_t found, uint32_t wanted) { return (found & wanted) == wanted; }

static x86_features ask_processor(void) {
    enum { YMM_STATE = 0x06, ZMM_STATE = 0xE0 }; /* the registers that the operating system saves, in XCR0 */
    x86_features features = {0, 0};
    uint32_t eax, ebx, ecx, edx, saved;
    if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || !has_all(ecx, bit_OSXSAVE | bit_AVX | bit_POPCNT)) return features;
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(edx) : "c"(0));
    if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx)) return features;
    features.avx2 = has_all(saved, YMM_STATE) && has_all(ebx, bit_AVX2 | bit_BMI | bit_BMI2);
    features.avx512 = features.avx2 && has_all(saved, ZMM_STATE) && has_all(ecx, bit_AVX512VBMI2) &&
                      has_all(ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
    return features;
}
#endif

const swarm_backend *swarm_backend_named(const char *name) {
#ifdef SWARM_X86
    x86_features features = ask_processor();
    if (features.avx512 && strcmp(name, "avx512") == 0) return &swarm_avx512;
    if (features.avx2 && strcmp(name, "avx2") == 0) return &swarm_avx2;
#endif
#ifdef SWARM_ARM
    if (strcmp(name, "neon") == 0) return &swarm_neon;
#endif
    return strcmp(name, "scalar") == 0 ? &swarm_scalar : NULL;
}
