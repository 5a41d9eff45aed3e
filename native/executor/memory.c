#include "memory.h"

#include <stdlib.h>
#include <string.h>

#define MOST_BYTES ((size_t)1 << 48)

bool kiln_block_grow(Block* block, size_t capacity, size_t keep) {
  if (!keep) kiln_block_free(block);
  char* allocation = capacity <= MOST_BYTES ? malloc(capacity + CACHE_LINE) : NULL;
  if (!allocation) return false;
  char* data = allocation + (CACHE_LINE - (uintptr_t)allocation % CACHE_LINE) % CACHE_LINE;
  if (keep) memcpy(data, block->data, keep);
  kiln_block_free(block);
  *block = (Block){data, capacity, allocation};
  return true;
}

void kiln_block_free(Block* block) {
  free(block->allocation);
  *block = (Block){0};
}

int64_t* kiln_append(Words* words, size_t count) {
  if (!words->words || words->count + count > words->capacity) {
    size_t capacity = 2 * (words->count + count) + 64;
    int64_t* grown = realloc(words->words, capacity * sizeof(int64_t));
    if (!grown) return NULL;
    words->words = grown;
    words->capacity = capacity;
  }
  words->count += count;
  return words->words + words->count - count;
}
