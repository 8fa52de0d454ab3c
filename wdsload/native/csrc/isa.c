#include "isa.h"

const Isa *isa = &ISA_SCALAR;

static const Isa *best_isa(void) {
#if defined(__x86_64__)
    __builtin_cpu_init();
    bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2");
    return has_avx2 ? &ISA_AVX2 : &ISA_SCALAR;
#elif defined(__aarch64__)
    return &ISA_NEON;
#else
    return &ISA_SCALAR;
#endif
}

__attribute__((constructor)) static void use_best_isa(void) { isa = best_isa(); }

bool use_isa(const char *name) {
    const Isa *chosen = strcmp(name, ISA_SCALAR.name) == 0 ? &ISA_SCALAR : best_isa();
    if (strcmp(name, chosen->name) != 0) {
        return false;
    }
    isa = chosen;
    return true;
}
