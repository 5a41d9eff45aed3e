// Verifies an archive's signature, which artifacts/signing.py writes. The last buffer holds it.

#include <string.h>

#include "archive.h"
#include "digests.h"

static Json skipped_buffers(const KilnArchive* archive) {
  Json skipped = json_get(kiln_content(archive, "signature"), "skipped");
  bool has_mac = archive->buffer_count && archive->buffers[archive->buffer_count - 1].size == SHA256_BYTES;
  return has_mac && json_is_list(skipped) ? skipped : NULL;
}

// For each position in order. `next` starts as the first of the `skipped`, which are sorted.
static bool is_signed(Json skipped, Json* next, size_t position) {
  if (json_natural(*next) != (int64_t)position) return true;
  *next = json_next(skipped, *next);
  return false;
}

size_t kiln_signed_size(const KilnArchive* archive) {
  Json skipped = skipped_buffers(archive), next = json_at(skipped, 0);
  if (!skipped) return 0;
  size_t size = BUFFER_ALIGNMENT;
  for (size_t i = 0; i + 1 < archive->buffer_count; i++) {
    if (is_signed(skipped, &next, i)) size += kiln_aligned(archive->buffers[i].size);
  }
  return size;
}

// The index holds every buffer's length, so no bytes can move from one buffer to the next.
void kiln_copy_signed(KilnArchive* archive, char* room) {
  Json skipped = skipped_buffers(archive), next = json_at(skipped, 0);
  Sha256 hash;
  kiln_sha256_start(&hash);
  kiln_sha256_add(&hash, archive->index.data, archive->index.size);
  room += (0 - (uintptr_t)room) % BUFFER_ALIGNMENT;
  for (size_t i = 0; skipped && i + 1 < archive->buffer_count; i++) {
    if (!is_signed(skipped, &next, i)) continue;
    KilnBytes* buffer = &archive->buffers[i];
    buffer->data = memcpy(room, buffer->data, buffer->size);
    kiln_sha256_add(&hash, buffer->data, buffer->size);
    room += kiln_aligned(buffer->size);
  }
  kiln_sha256_end(&hash, archive->digest);
  kiln_release_archive_pages(archive);
}

// Either half of HMAC.
static void hash_with_key(const uint8_t* key, uint8_t pad, uint8_t digest[SHA256_BYTES]) {
  uint8_t block[SHA256_BLOCK];
  for (size_t i = 0; i < sizeof block; i++) block[i] = (i < KILN_KEY_BYTES ? key[i] : 0) ^ pad;
  Sha256 hash;
  kiln_sha256_start(&hash);
  kiln_sha256_add(&hash, block, sizeof block);
  kiln_sha256_add(&hash, digest, SHA256_BYTES);
  kiln_sha256_end(&hash, digest);
}

bool kiln_is_signed_with(const KilnArchive* archive, const uint8_t* key) {
  if (!skipped_buffers(archive)) return false;
  uint8_t mac[SHA256_BYTES], difference = 0;
  memcpy(mac, archive->digest, sizeof mac);
  hash_with_key(key, 0x36, mac);
  hash_with_key(key, 0x5C, mac);
  const char* stored = archive->buffers[archive->buffer_count - 1].data;
  for (size_t i = 0; i < sizeof mac; i++) difference |= mac[i] ^ (uint8_t)stored[i];  // in constant time
  return !difference;
}
