// How kernels that IREE has compiled are found and called: version 6 of its executable libraries.

#pragma once
#include <stddef.h>
#include <stdint.h>

#define LIBRARY_VERSION 6
#define LIBRARY_ENTRY "iree_hal_executable_library_query"

typedef struct {
  uint32_t unused_group_size[2];
  uint16_t unused_group_depth;
  uint16_t constant_count;
  uint32_t groups_x, groups_y;
  uint16_t groups_z;
  uint8_t unused_concurrency;
  uint8_t buffer_count;
  const int64_t* sizes;  // which the kernel reads as pairs of 32-bit constants
  char* const* buffers;
  const size_t* unused_lengths;
} DispatchState;

typedef struct {
  uint32_t x, y;
  uint16_t z, unused;
  uint32_t unused_processor;
  char* scratch;
  uint32_t scratch_size;
} GroupState;

// Our kernels read no environment, and always return 0.
typedef int Kernel(const void* environment, const DispatchState* dispatch, const GroupState* group);

typedef struct {
  const void* header;
  uint32_t import_count;
  const void* imports;
  uint32_t export_count;
  Kernel* const* exports;
} KernelLibrary;

typedef const KernelLibrary* LibraryEntry(uint32_t version, const void* environment);
