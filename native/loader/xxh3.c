// XXH3-128 for long inputs, with no seed, as its specification defines it.

#include <string.h>

#include "digests.h"

#define LANES 8
#define STRIPE 64
#define BLOCK (16 * STRIPE)
#define PIECE (8 << 20)

#define PRIME32_1 0x9E3779B1u
#define PRIME32_2 0x85EBCA77u
#define PRIME32_3 0xC2B2AE3Du
#define PRIME64_1 UINT64_C(0x9E3779B185EBCA87)
#define PRIME64_2 UINT64_C(0xC2B2AE3D27D4EB4F)
#define PRIME64_3 UINT64_C(0x165667B19E3779F9)
#define PRIME64_4 UINT64_C(0x85EBCA77C2B2AE63)
#define PRIME64_5 UINT64_C(0x27D4EB2F165667C5)

static const uint64_t SECRET[] = {
    0xbe4ba423396cfeb8, 0x1cad21f72c81017c, 0xdb979083e96dd4de, 0x1f67b3b7a4a44072,
    0x78e5c0cc4ee679cb, 0x2172ffcc7dd05a82, 0x8e2443f7744608b8, 0x4c263a81e69035e0,
    0xcb00c391bb52283c, 0xa32e531b8b65d088, 0x4ef90da297486471, 0xd8acdea946ef1938,
    0x3f349ce33f76faa8, 0x1d4f0bc7c7bbdcf9, 0x3159b4cd4be0518a, 0x647378d9c97e9fc8,
    0xc3ebd33483acc5ea, 0xeb6313faffa081c5, 0x49daf0b751dd0d17, 0x9e68d429265516d3,
    0xfca1477d58be162b, 0xce31d07ad1b8f88f, 0x280416958f3acb45, 0x7e404bbbcafbd7af,
};
#define LAST_KEY (sizeof SECRET - STRIPE)

static uint64_t word_at(const void* bytes, size_t offset) {
  uint64_t word;
  memcpy(&word, (const char*)bytes + offset, sizeof word);
  return word;
}

// Each stripe takes the secret from one word further on.
static void add_stripes(uint64_t* restrict sums, const char* restrict data, size_t count, size_t key) {
  for (; count; count--, data += STRIPE, key += 8) {
    for (size_t i = 0; i < LANES; i++) {
      uint64_t keyed = word_at(data, 8 * i) ^ word_at(SECRET, key + 8 * i);
      sums[i] += (keyed & UINT32_MAX) * (keyed >> 32) + word_at(data, 8 * (i ^ 1));
    }
  }
}

// The two halves of the 128-bit product, combined.
static uint64_t fold(uint64_t a, uint64_t b) {
  uint64_t a_low = a & UINT32_MAX, b_low = b & UINT32_MAX;
  uint64_t first = (a >> 32) * b_low + (a_low * b_low >> 32), second = a_low * (b >> 32) + (first & UINT32_MAX);
  return a * b ^ ((a >> 32) * (b >> 32) + (first >> 32) + (second >> 32));
}

static void write_half(const uint64_t* sums, size_t key, uint64_t half, uint8_t* bytes) {
  for (size_t i = 0; i < LANES; i += 2) {
    half += fold(sums[i] ^ word_at(SECRET, key + 8 * i), sums[i + 1] ^ word_at(SECRET, key + 8 * i + 8));
  }
  half = (half ^ half >> 37) * UINT64_C(0x165667919E3779F9);
  half ^= half >> 32;
  for (int i = 0; i < 8; i++) bytes[i] = (uint8_t)(half >> (56 - 8 * i));
}

void kiln_xxh3(const char* data, size_t size, void (*passed)(const char*, size_t), uint8_t digest[XXH3_BYTES]) {
  uint64_t sums[LANES] = {PRIME32_3, PRIME64_1, PRIME64_2, PRIME64_3, PRIME64_4, PRIME32_2, PRIME64_5, PRIME32_1};
  size_t at = 0;
  while (size - at > BLOCK) {
    add_stripes(sums, data + at, BLOCK / STRIPE, 0);
    for (size_t i = 0; i < LANES; i++) {
      sums[i] = (sums[i] ^ sums[i] >> 47 ^ word_at(SECRET, LAST_KEY + 8 * i)) * PRIME32_1;
    }
    if ((at += BLOCK) % PIECE == 0 && passed) passed(data + at - PIECE, PIECE);
  }
  add_stripes(sums, data + at, (size - at - 1) / STRIPE, 0);
  add_stripes(sums, data + size - STRIPE, 1, LAST_KEY - 7);
  write_half(sums, LAST_KEY - 11, ~(size * PRIME64_2), digest);
  write_half(sums, 11, size * PRIME64_1, digest + 8);
}
