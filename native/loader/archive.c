// Opens the container: a header, an index and buffers.

#include "archive.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../executor/platform.h"
#include "digests.h"

typedef struct {
  char magic[8];
  uint64_t version, length;
  uint8_t checksum[XXH3_BYTES];  // of all that follows
} Preamble;

#define INDEX_OFFSET (sizeof(Preamble) + sizeof(uint64_t))
#define BAD_INDEX "it is damaged: its index cannot be read"
#define COMPLAIN(...) (snprintf(archive->problem, sizeof archive->problem, __VA_ARGS__), archive->problem)

static bool has_checksum(const KilnArchive* archive, const Preamble* preamble) {
  uint8_t found[XXH3_BYTES];
  const char* body = archive->whole.data + sizeof *preamble;
  kiln_xxh3(body, archive->whole.size - sizeof *preamble, archive->is_mapped ? kiln_release_pages : NULL, found);
  kiln_release_archive_pages(archive);
  return !memcmp(found, preamble->checksum, sizeof found);
}

static const char* check_preamble(KilnArchive* archive) {
  Preamble preamble;
  size_t size = archive->whole.size;
  if (size && memcmp(archive->whole.data, "ORTKILN", size < sizeof preamble.magic ? size : sizeof preamble.magic))
    return "it was not written by ortkiln, or its first bytes are damaged";
  if (size < sizeof preamble) return COMPLAIN("it is truncated: only %zu bytes are left", size);
  memcpy(&preamble, archive->whole.data, sizeof preamble);
  unsigned long long version = preamble.version, length = preamble.length;
  if (version > KILN_FORMAT_VERSION) {
    return COMPLAIN("its format, version %llu, is newer than this ortkiln's (%d); upgrade ortkiln", version,
                    KILN_FORMAT_VERSION);
  }
  if (size < length) return COMPLAIN("it is truncated: %zu of %llu bytes are left", size, length);
  bool is_whole = version && size == length && size >= KILN_LEAST_ARCHIVE_BYTES && has_checksum(archive, &preamble);
  return is_whole ? NULL : "it is damaged or was altered: its checksum does not match";
}

static const char* find_buffers(KilnArchive* archive, size_t end) {
  Json lengths = json_get(archive->tokens, "buffers");
  if (!json_is_list(lengths)) return BAD_INDEX;
  if (!(archive->buffers = calloc(json_count(lengths) + 1, sizeof(KilnBytes)))) return "there is no memory to read it";
  JSON_EACH(item, lengths) {
    size_t start = kiln_aligned(end);
    int64_t length = json_natural(item);
    if (length < 0 || start > archive->whole.size || (uint64_t)length > archive->whole.size - start)
      return BAD_INDEX " (a buffer lies outside it)";
    archive->buffers[archive->buffer_count++] = (KilnBytes){archive->whole.data + start, (size_t)length};
    end = start + (size_t)length;
  }
  return NULL;
}

const char* kiln_open_archive(KilnArchive* archive, const char* data, size_t size, bool is_mapped) {
  *archive = (KilnArchive){.whole = {data, size}, .is_mapped = is_mapped};
  const char* problem = check_preamble(archive);
  if (problem) return problem;
  uint64_t length;
  memcpy(&length, data + sizeof(Preamble), sizeof length);
  if (!length || length > size - INDEX_OFFSET) return BAD_INDEX;
  char* index = malloc((size_t)length);
  if (!index) return "there is no memory to read it";
  archive->index = (KilnBytes){memcpy(index, data + INDEX_OFFSET, (size_t)length), (size_t)length};
  archive->tokens = json_parse(index, (size_t)length);
  return find_buffers(archive, INDEX_OFFSET + (size_t)length);
}

void kiln_close_archive(KilnArchive* archive) {
  free((char*)archive->index.data);
  free(archive->tokens);
  free(archive->buffers);
  *archive = (KilnArchive){0};
}

Json kiln_content(const KilnArchive* archive, const char* key) {
  return json_get(json_get(archive->tokens, "content"), key);
}

const KilnBytes* kiln_buffer(const KilnArchive* archive, Json position) {
  uint64_t at = (uint64_t)json_natural(position);
  return at < archive->buffer_count ? &archive->buffers[at] : NULL;
}

void kiln_release_archive_pages(const KilnArchive* archive) {
  if (archive->is_mapped) kiln_release_pages(archive->whole.data, archive->whole.size);
}
