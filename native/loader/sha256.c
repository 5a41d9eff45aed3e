// SHA-256, as FIPS 180-4 defines it.

#include <string.h>

#include "digests.h"

// The fractions of the first primes' square roots, and of their cube roots.
static const uint32_t START[8] = {
    0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19,
};
static const uint32_t ROUNDS[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2,
};

static uint32_t rotate(uint32_t x, int bits) { return x >> bits | x << (32 - bits); }

static void compress(uint32_t* state, const uint8_t* block) {
  uint32_t w[64], a = state[0], b = state[1], c = state[2], d = state[3];
  uint32_t e = state[4], f = state[5], g = state[6], h = state[7];
  for (int i = 0; i < 16; i++, block += 4) w[i] = (uint32_t)block[0] << 24 | block[1] << 16 | block[2] << 8 | block[3];
  for (int i = 0; i < 64; i++) {
    if (i >= 16) {
      uint32_t x = w[i - 15], y = w[i - 2];
      w[i] = w[i - 16] + w[i - 7] + (rotate(x, 7) ^ rotate(x, 18) ^ x >> 3) + (rotate(y, 17) ^ rotate(y, 19) ^ y >> 10);
    }
    uint32_t first = h + (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25)) + ((e & f) ^ (~e & g)) + ROUNDS[i] + w[i];
    uint32_t second = (rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    h = g, g = f, f = e, e = d + first, d = c, c = b, b = a, a = first + second;
  }
  const uint32_t results[8] = {a, b, c, d, e, f, g, h};
  for (int i = 0; i < 8; i++) state[i] += results[i];
}

void kiln_sha256_start(Sha256* hash) {
  memcpy(hash->state, START, sizeof START);
  hash->length = 0;
}

void kiln_sha256_add(Sha256* hash, const void* data, size_t size) {
  for (size_t at = 0, part; at < size; at += part) {
    size_t filled = hash->length % SHA256_BLOCK;
    part = size - at < SHA256_BLOCK - filled ? size - at : SHA256_BLOCK - filled;
    memcpy(hash->block + filled, (const char*)data + at, part);
    if ((hash->length += part) % SHA256_BLOCK == 0) compress(hash->state, hash->block);
  }
}

void kiln_sha256_end(Sha256* hash, uint8_t digest[SHA256_BYTES]) {
  uint8_t padding[SHA256_BLOCK + 8] = {0x80};
  size_t size = SHA256_BLOCK - (hash->length + 8) % SHA256_BLOCK;
  for (int i = 0; i < 8; i++) padding[size + i] = (uint8_t)(8 * hash->length >> (56 - 8 * i));
  kiln_sha256_add(hash, padding, size + 8);
  for (int i = 0; i < SHA256_BYTES; i++) digest[i] = (uint8_t)(hash->state[i / 4] >> (24 - 8 * (i % 4)));
}
