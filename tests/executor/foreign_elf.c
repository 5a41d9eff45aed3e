// The ELF loader as it is built for another processor: AArch64 with -Daarch64, or else RISC-V.

#include <stdint.h>
#include <string.h>

#undef __x86_64__
#undef __aarch64__
#ifdef aarch64
#define __aarch64__ 1
#endif

#include "elf.c"
