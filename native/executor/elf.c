#include "elf.h"

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "platform.h"

// The machine's number, and its relocations: by the base alone, to a symbol plus an addend, and two to a symbol.
#if defined(__x86_64__) || defined(_M_X64)
enum { MACHINE = 62, RELATIVE = 8, ABSOLUTE_64 = 1, GLOBAL_DATA = 6, JUMP_SLOT = 7 };
#elif defined(__aarch64__) || defined(_M_ARM64)
enum { MACHINE = 183, RELATIVE = 1027, ABSOLUTE_64 = 257, GLOBAL_DATA = 1025, JUMP_SLOT = 1026 };
#else
enum { MACHINE = 243, RELATIVE = 3, ABSOLUTE_64 = 2, GLOBAL_DATA = 2, JUMP_SLOT = 5 };
#endif

enum { SHARED_OBJECT = 3, LOAD = 1, DYNAMIC = 2, THREAD_LOCAL = 7, EXECUTE = 1, WRITE = 2, WEAK = 2 };
enum { NEEDED = 1, PLT_BYTES = 2, HASH = 4, STRINGS = 5, SYMBOLS = 6, RELA = 7, RELA_BYTES = 8, PLT = 23 };
enum { REL = 17, INIT_ARRAY = 25, INIT_ARRAY_BYTES = 27, RELR = 36, KNOWN_TAGS };

#define MOST_IMAGE_BYTES ((uint64_t)1 << 30)
#define MOST_SEGMENTS 64

typedef struct {
  char magic[6], unused_identity[10];
  uint16_t type, machine;
  uint32_t version;
  uint64_t entry, segments, sections;
  uint32_t flags;
  uint16_t header_size, segment_size, segment_count, unused[3];
} Header;

typedef struct {
  uint32_t type, flags;
  uint64_t offset, address, unused_address, file_size, size, alignment;
} Segment;

typedef struct {
  uint32_t name;
  uint8_t info, other;
  uint16_t section;
  uint64_t value, size;
} Symbol;

typedef struct {
  uint64_t address;
  uint32_t type, symbol;
  uint64_t addend;
} Relocation;

static bool fits(uint64_t offset, uint64_t length, uint64_t size) { return offset <= size && length <= size - offset; }

// Reads item `index` of a table.
static bool read_item(const Image* image, uint64_t table, uint64_t index, void* item, size_t size) {
  if (table > image->size || index >= (image->size - table) / size) return false;
  memcpy(item, image->base + table + index * size, size);
  return true;
}

static const char* map_segments(const char* file, size_t size, const Segment* segments, size_t count, Image* image) {
  uint64_t page = kiln_page_size(), end = 0;
  for (const Segment* s = segments; s < segments + count; s++) {
    if (s->type == THREAD_LOCAL) return "a library has thread-local variables";
    if (s->type != LOAD) continue;
    if (!fits(s->offset, s->file_size, size) || s->file_size > s->size || !fits(s->address, s->size, MOST_IMAGE_BYTES))
      return "a library's segment lies outside it";
    if (s->address < end) return "a library's segments share a page";
    end = (s->address + s->size + page - 1) / page * page;
  }
  if (!end) return "a library is empty";
  if (!(image->base = kiln_map_pages(end))) return "there is no memory for a library";
  image->size = end;
  for (const Segment* s = segments; s < segments + count; s++) {
    if (s->type == LOAD) memcpy(image->base + s->address, file + s->offset, s->file_size);
  }
  return NULL;
}

static const char* read_tags(const Image* image, const Segment* dynamic, uint64_t tags[KNOWN_TAGS]) {
  for (uint64_t i = 0, entry[2]; read_item(image, dynamic->address, i, entry, sizeof entry); i++) {
    if (!entry[0]) return NULL;
    if (entry[0] == NEEDED) return "a library needs another";
    if (entry[0] == REL || entry[0] == RELR) return "a library has a relocation of an unknown kind";
    if (entry[0] < KNOWN_TAGS) tags[entry[0]] = entry[1];
  }
  return "a library's dynamic section has no end";
}

static const char* relocate(const Image* image, uint64_t symbols, uint64_t table, uint64_t bytes) {
  for (uint64_t i = 0; i < bytes / sizeof(Relocation); i++) {
    Relocation r;
    if (!read_item(image, table, i, &r, sizeof r) || !fits(r.address, 8, image->size))
      return "a library's relocation lies outside it";
    uint64_t value = (uintptr_t)image->base + r.addend;
    if (r.type == ABSOLUTE_64 || r.type == GLOBAL_DATA || r.type == JUMP_SLOT) {
      Symbol symbol;
      if (!read_item(image, symbols, r.symbol, &symbol, sizeof symbol)) return "a library's symbol lies outside it";
      if (!symbol.section && symbol.info >> 4 != WEAK) return "a library imports a symbol";
      value = symbol.section ? value + symbol.value : r.addend;
    } else if (r.type != RELATIVE) {
      return "a library has a relocation of an unknown kind";
    }
    memcpy(image->base + r.address, &value, sizeof value);
  }
  return NULL;
}

static const char* find_symbol(Image* image, size_t file_size, const uint64_t tags[KNOWN_TAGS], const char* name) {
  uint32_t count = 0;  // the second word of the hash table
  read_item(image, tags[HASH], 1, &count, sizeof count);
  if (count > file_size / sizeof(Symbol)) return "a library's symbol lies outside it";
  Symbol symbol;
  for (uint32_t i = 0; i < count && read_item(image, tags[SYMBOLS], i, &symbol, sizeof symbol); i++) {
    if (!fits(tags[STRINGS], (uint64_t)symbol.name + strlen(name) + 1, image->size)) continue;
    if (memcmp(image->base + tags[STRINGS] + symbol.name, name, strlen(name) + 1)) continue;
    if (!symbol.section || symbol.value >= image->size) break;
    image->symbol = image->base + symbol.value;
    return NULL;
  }
  return "a library has no entry point";
}

static bool is_code(const Image* image, const Segment* segments, size_t count, uintptr_t pointer) {
  uint64_t address = pointer - (uintptr_t)image->base;
  for (const Segment* s = segments; s < segments + count; s++) {
    if (s->type == LOAD && s->flags & EXECUTE && address - s->address < s->file_size) return true;
  }
  return false;
}

static const char* protect(const Image* image, const Segment* segments, size_t count) {
  for (const Segment* s = segments; s < segments + count; s++) {
    if (s->type != LOAD || !s->size) continue;
    if (s->flags & WRITE && s->flags & EXECUTE) return "a library's code is writable";
    uint64_t start = s->address - s->address % kiln_page_size();
    if (!(s->flags & WRITE) && !kiln_seal_pages(image->base + start, s->address + s->size - start, s->flags & EXECUTE))
      return "the system does not let this process make code executable";
  }
  return NULL;
}

const char* kiln_elf_load(const char* file, size_t size, const char* symbol, Image* image) {
  *image = (Image){0};
  Header header;
  if (size < sizeof header) return "a library is truncated";
  memcpy(&header, file, sizeof header);
  if (memcmp(header.magic, "\177ELF\2\1", sizeof header.magic) || header.type != SHARED_OBJECT)
    return "a library is no 64-bit ELF file";
  if (header.machine != MACHINE) return "a library is for another processor";
  size_t count = header.segment_count;
  if (header.segment_size != sizeof(Segment) || count > MOST_SEGMENTS ||
      !fits(header.segments, count * sizeof(Segment), size))
    return "a library's table of segments is not valid";
  Segment segments[MOST_SEGMENTS];
  memcpy(segments, file + header.segments, count * sizeof(Segment));

  uint64_t tags[KNOWN_TAGS] = {0};
  const char* problem = map_segments(file, size, segments, count, image);
  for (size_t i = 0; i < count && !problem; i++) {
    if (segments[i].type == DYNAMIC) problem = read_tags(image, &segments[i], tags);
  }
  if (!problem) problem = relocate(image, tags[SYMBOLS], tags[RELA], tags[RELA_BYTES]);
  if (!problem) problem = relocate(image, tags[SYMBOLS], tags[PLT], tags[PLT_BYTES]);
  if (!problem) problem = find_symbol(image, size, tags, symbol);
  if (problem) return problem;
  if (tags[INIT_ARRAY] % 8 || !fits(tags[INIT_ARRAY], tags[INIT_ARRAY_BYTES], image->size))
    return "a library's initializers lie outside it";
  image->initializers = (void (**)(void))(image->base + tags[INIT_ARRAY]);
  image->initializer_count = tags[INIT_ARRAY_BYTES] / 8;
  if (!is_code(image, segments, count, (uintptr_t)image->symbol)) return "a library's entry point is no code";
  for (size_t i = 0; i < image->initializer_count; i++) {
    if (!is_code(image, segments, count, (uintptr_t)image->initializers[i])) return "a library's initializer is no code";
  }
  return protect(image, segments, count);
}

void kiln_elf_unload(Image* image) {
  if (image->base) kiln_unmap_pages(image->base, image->size);
  image->base = NULL;
}
