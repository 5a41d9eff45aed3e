// What this processor can run. A feature that is not named here counts as missing.

#include <string.h>

#include "archive.h"

#if defined(__x86_64__) || defined(_M_X64)
#ifdef _MSC_VER
#include <intrin.h>
#else
#include <cpuid.h>
#endif
#ifdef __APPLE__
#define AVX512_STATE AVX_STATE  // macOS turns the rest on at a thread's first use.
#else
#define AVX512_STATE 0xE6
#endif
#define AVX_STATE 0x06  // the registers that the system must save, as bits of XCR0
#define OSXSAVE_BIT 27

enum { EAX, EBX, ECX, EDX };

static const struct {
  const char* name;
  unsigned leaf, subleaf, word, bit, state;
} FEATURES[] = {
    {"ssse3", 1, 0, ECX, 9, 0},
    {"sse4_1", 1, 0, ECX, 19, 0},
    {"sse4_2", 1, 0, ECX, 20, 0},
    {"movbe", 1, 0, ECX, 22, 0},
    {"popcnt", 1, 0, ECX, 23, 0},
    {"bmi1", 7, 0, EBX, 3, 0},
    {"bmi2", 7, 0, EBX, 8, 0},
    {"fma", 1, 0, ECX, 12, AVX_STATE},
    {"avx", 1, 0, ECX, 28, AVX_STATE},
    {"f16c", 1, 0, ECX, 29, AVX_STATE},
    {"avx2", 7, 0, EBX, 5, AVX_STATE},
    {"avx_vnni", 7, 1, EAX, 4, AVX_STATE},
    {"avx512f", 7, 0, EBX, 16, AVX512_STATE},
    {"avx512dq", 7, 0, EBX, 17, AVX512_STATE},
    {"avx512cd", 7, 0, EBX, 28, AVX512_STATE},
    {"avx512bw", 7, 0, EBX, 30, AVX512_STATE},
    {"avx512vl", 7, 0, EBX, 31, AVX512_STATE},
    {"avx512_vnni", 7, 0, ECX, 11, AVX512_STATE},
    {"avx512_bf16", 7, 1, EAX, 5, AVX512_STATE},
};

static unsigned cpuid(unsigned leaf, unsigned subleaf, unsigned word) {
  unsigned words[4];
#ifdef _MSC_VER
  __cpuidex((int*)words, (int)leaf, (int)subleaf);
#else
  __cpuid_count(leaf, subleaf, words[EAX], words[EBX], words[ECX], words[EDX]);
#endif
  return words[word];
}

static unsigned saved_state(void) {
  if (!(cpuid(1, 0, ECX) >> OSXSAVE_BIT & 1)) return 0;
#ifdef _MSC_VER
  return (unsigned)_xgetbv(0);
#else
  unsigned low, high;
  __asm__("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
#endif
}

bool kiln_processor_has(const char* name) {
  for (size_t i = 0; i < sizeof FEATURES / sizeof *FEATURES; i++) {
    if (strcmp(name, FEATURES[i].name)) continue;
    unsigned leaf = FEATURES[i].leaf, subleaf = FEATURES[i].subleaf, state = FEATURES[i].state;
    if (leaf > cpuid(0, 0, EAX) || (subleaf && subleaf > cpuid(leaf, 0, EAX))) return false;
    return (cpuid(leaf, subleaf, FEATURES[i].word) >> FEATURES[i].bit & 1) && (saved_state() & state) == state;
  }
  return !strcmp(name, "x86_64");
}

#elif defined(__aarch64__) || defined(_M_ARM64)
#ifdef __linux__
#include <sys/auxv.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

static const struct {
  const char *name, *on_apple;
  int word, bit;  // of Linux's hardware capabilities
} FEATURES[] = {
    {"asimddp", "hw.optional.arm.FEAT_DotProd", 1, 20},
    {"i8mm", "hw.optional.arm.FEAT_I8MM", 2, 13},
    {"bf16", "hw.optional.arm.FEAT_BF16", 2, 14},
};

bool kiln_processor_has(const char* name) {
  for (size_t i = 0; i < sizeof FEATURES / sizeof *FEATURES; i++) {
    if (strcmp(name, FEATURES[i].name)) continue;
#ifdef __linux__
    return getauxval(FEATURES[i].word == 1 ? AT_HWCAP : AT_HWCAP2) >> FEATURES[i].bit & 1;
#elif defined(__APPLE__)
    int has = 0;
    return !sysctlbyname(FEATURES[i].on_apple, &has, &(size_t){sizeof has}, NULL, 0) && has;
#endif
  }
  return !strcmp(name, "aarch64");
}

#elif defined(__riscv) && __riscv_xlen == 64
bool kiln_processor_has(const char* name) { return !strcmp(name, "riscv64"); }

#else
bool kiln_processor_has(const char* name) { return false; }
#endif
