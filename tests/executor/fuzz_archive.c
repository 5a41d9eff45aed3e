// Any bytes, as an archive: it is refused, or its signature, targets, text and records are read within bounds. Stored
// code never runs: the executor is a stand-in, which touches all the memory that it is given.

#include <string.h>

#include "../../native/executor/executor.h"
#include "../../native/executor/platform.h"
#include "../../native/loader/archive.h"
#include "../../native/loader/digests.h"
#include "check.h"

#define MOST_PACKED_BYTES (1 << 20)
#define MOST_LOADS 8
enum { LENGTH_OFFSET = 16, BODY_OFFSET = 40, INDEX_OFFSET = 48 };

size_t accepted;
static volatile char sink;

static void touch(const char* data, size_t size) {
  if (size) sink = data[0] ^ data[size - 1];
}

char* kiln_map_pages(size_t size) { return size <= MOST_PACKED_BYTES ? malloc(size) : NULL; }
void kiln_unmap_pages(char* pages, size_t size) { free(pages); }
void kiln_prefer_huge_pages(char* pages, size_t size) { touch(pages, size); }
void kiln_release_pages(const char* start, size_t size) { touch(start, size); }
int64_t kiln_now(void) { return 0; }
bool kiln_processor_has(const char* name) { return strlen(name) > 1; }

const char* kiln_program_open(const char* code, size_t size, const Span* weights, size_t count, Program** program) {
  touch(code, size);
  for (size_t i = 0; i < count; i++) touch(weights[i].data, weights[i].size);
  *program = size ? malloc(1) : NULL;
  return size ? NULL : "the program is truncated";
}

void kiln_program_close(Program* program) { free(program); }

int kiln_program_run(Program* program, Host* host) {
  for (size_t i = 0; i < host->input_count; i++) touch(host->inputs[i].memory.data, host->inputs[i].memory.size);
  for (size_t i = 0; i < host->output_count; i++) {
    Span output;
    CHECK(host->allocate(host, i, NULL, 0, &output) && !host->should_stop(host, false));
    touch(output.data, output.size);
  }
  return KILN_DONE;
}

static void load_partitions(const KilnArchive* archive) {
  Json code = kiln_content(archive, "code"), programs = json_get(code, "programs");
  kiln_choose_target(code, "aarch64,x86-64");
  size_t target = (size_t)kiln_choose_target(code, NULL), loads = 0;
  for (Json name = programs && programs->span > 1 ? programs + 1 : NULL; name && loads++ < MOST_LOADS;) {
    char* text = json_copy_text(name);
    KilnPartition partition;
    accepted += !kiln_load_partition(archive, target, text ? text : "", &partition);
    kiln_unload_partition(&partition);
    free(text);
    name = json_next(programs, name);
  }
}

static void read_archive(const char* data, size_t size) {
  KilnArchive archive;
  if (!kiln_open_archive(&archive, data, size, true)) {
    size_t signed_size = kiln_signed_size(&archive);
    char* room = signed_size ? malloc(signed_size + 1) : NULL;
    if (room) kiln_copy_signed(&archive, room + 1);
    CHECK(!kiln_is_signed_with(&archive, (uint8_t[KILN_KEY_BYTES]){0}));
    for (size_t i = 0; i < archive.buffer_count; i++) touch(archive.buffers[i].data, archive.buffers[i].size);
    for (uint32_t i = 0; i < archive.tokens->span; i++) free(json_copy_text(&archive.tokens[i]));
    load_partitions(&archive);
    free(room);
  }
  kiln_close_archive(&archive);
}

// Anyone can write a valid checksum, so the input is also read with one, and with an index that ends at the first zero.
int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  read_archive((const char*)data, size);
  if (size < KILN_LEAST_ARCHIVE_BYTES) return 0;
  char* sealed = memcpy(malloc(size), data, size);
  uint64_t length = size, index_length = strnlen(sealed + INDEX_OFFSET, size - INDEX_OFFSET);
  memcpy(sealed + LENGTH_OFFSET, &length, sizeof length);
  if (sealed[CHECKSUM_OFFSET] & 7) memcpy(sealed + BODY_OFFSET, &index_length, sizeof index_length);
  kiln_xxh3(sealed + BODY_OFFSET, size - BODY_OFFSET, NULL, (uint8_t*)sealed + CHECKSUM_OFFSET);
  read_archive(sealed, size);
  free(sealed);
  return 0;
}
