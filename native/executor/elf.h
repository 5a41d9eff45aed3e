// Loads, from memory, the ELF libraries that IREE links: they import nothing.

#pragma once
#include <stddef.h>

typedef struct {
  char* base;  // NULL if nothing is loaded
  size_t size;
  char* symbol;
  void (**initializers)(void);  // for the caller to run
  size_t initializer_count;
} Image;

// Runs nothing of the file. Returns what is wrong with it, or NULL. Unload the image in either case.
const char* kiln_elf_load(const char* file, size_t size, const char* symbol, Image* image);
void kiln_elf_unload(Image* image);
