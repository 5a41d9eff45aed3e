// The archive's checksum and its signature's digest. Both are written for little-endian processors.

#pragma once
#include <stddef.h>
#include <stdint.h>

#define XXH3_BYTES 16
#define SHA256_BYTES 32
#define SHA256_BLOCK 64

// XXH3-128 in its canonical form, of more than 240 bytes. `passed` is told of each few megabytes that have been read.
void kiln_xxh3(const char* data, size_t size, void (*passed)(const char*, size_t), uint8_t digest[XXH3_BYTES]);

typedef struct {
  uint32_t state[8];
  uint64_t length;
  uint8_t block[SHA256_BLOCK];
} Sha256;

void kiln_sha256_start(Sha256* hash);
void kiln_sha256_add(Sha256* hash, const void* data, size_t size);
void kiln_sha256_end(Sha256* hash, uint8_t digest[SHA256_BYTES]);
