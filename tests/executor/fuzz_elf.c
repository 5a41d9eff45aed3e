// A fuzz target for the ELF loader. It never runs the file's code.

#include "check.h"
#include "elf.h"
#include "kernel_abi.h"
#include "platform.h"

size_t accepted;

// Stand-ins for the platform. Pages come from the heap, where AddressSanitizer sees an access beside them.

#define MOST_MAPPED_BYTES (1 << 20)
#ifndef PAGE_BYTES
#define PAGE_BYTES 4096
#endif

static const Image* loading;

size_t kiln_page_size(void) { return PAGE_BYTES; }
char* kiln_map_pages(size_t size) { return size <= MOST_MAPPED_BYTES ? calloc(size, 1) : NULL; }
void kiln_unmap_pages(char* pages, size_t size) { free(pages); }

static bool is_inside(const void* start, size_t size) {
  size_t offset = (uintptr_t)start - (uintptr_t)loading->base;
  return offset <= loading->size && size <= loading->size - offset;
}

bool kiln_seal_pages(char* pages, size_t size, bool executable) {
  CHECK(is_inside(pages, size) && (size_t)(pages - loading->base) % PAGE_BYTES == 0);
  return true;
}

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  Image image;
  loading = &image;
  if (!kiln_elf_load((const char*)data, size, LIBRARY_ENTRY, &image)) {
    accepted++;
    CHECK(is_inside(image.symbol, 1) && is_inside(image.initializers, image.initializer_count * sizeof(void*)));
    for (size_t i = 0; i < image.initializer_count; i++) CHECK(is_inside((void*)image.initializers[i], 1));
  }
  kiln_elf_unload(&image);
  return 0;
}
