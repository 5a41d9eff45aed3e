// Memory that only grows.

#pragma once
#include "executor.h"

#define CACHE_LINE 64

typedef struct {
  char* data;  // at the start of a cache line
  size_t capacity;
  void* allocation;
} Block;

// Replaces the block by a larger one that starts with the same `keep` bytes. False without memory.
bool kiln_block_grow(Block* block, size_t capacity, size_t keep);
void kiln_block_free(Block* block);
