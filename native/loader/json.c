#include "json.h"

#include <stdlib.h>
#include <string.h>

#define NO_PARENT UINT32_MAX
#define MOST_DIGITS 18

static bool is_separator(char c) { return (unsigned char)c <= ' ' || c == ',' || c == ':'; }
static bool opens(char c) { return c == '[' || c == '{'; }
static bool closes(char c) { return c == ']' || c == '}'; }
static bool is_a(Json value, char first) { return value && *value->text == first; }

// The length of the next token, which `at` is moved to. 0 at the end, and for a string that has none.
static size_t next_token(const char** at, const char* end) {
  while (*at < end && is_separator(**at)) ++*at;
  const char* text = *at;
  size_t rest = (size_t)(end - text), length = 1;
  if (!rest) return 0;
  if (opens(*text) || closes(*text)) return 1;
  if (*text != '"') {
    while (length < rest && !is_separator(text[length]) && !closes(text[length])) length++;
    return length;
  }
  while (length < rest && text[length] != '"') length += text[length] == '\\' ? 2 : 1;
  return length < rest ? length + 1 : 0;
}

JsonToken* json_parse(const char* text, size_t size) {
  if (size >= NO_PARENT) return NULL;
  const char *end = text + size, *at = text;
  uint32_t count = 0, parent = NO_PARENT;
  for (size_t length; (length = next_token(&at, end)) != 0; at += length) count += !closes(*at);
  JsonToken* tokens = count && at == end ? calloc(count, sizeof(JsonToken)) : NULL;
  if (!tokens) return NULL;
  count = 0;
  at = text;
  // Until a container closes, its span holds its parent.
  for (size_t length; (length = next_token(&at, end)) != 0; at += length) {
    if (!closes(*at)) {
      tokens[count] = (JsonToken){at, (uint32_t)length, opens(*at) ? parent : 1};
      parent = opens(*at) ? count : parent;
      count++;
    } else if (parent != NO_PARENT) {
      uint32_t closed = parent;
      parent = tokens[closed].span;
      tokens[closed].span = count - closed;
    }
  }
  if (parent == NO_PARENT && tokens->span == count) return tokens;
  free(tokens);
  return NULL;
}

Json json_next(Json list, Json item) {
  return item && item + item->span < list + list->span ? item + item->span : NULL;
}

bool json_is_list(Json value) { return is_a(value, '['); }

Json json_at(Json list, size_t position) {
  Json item = json_is_list(list) && list->span > 1 ? list + 1 : NULL;
  for (; item && position; position--) item = json_next(list, item);
  return item;
}

size_t json_count(Json list) {
  size_t count = 0;
  JSON_EACH(item, list) count++;
  return count;
}

Json json_get(Json object, const char* key) {
  Json name = is_a(object, '{') && object->span > 1 ? object + 1 : NULL;
  while (name && !json_is_text(name, key)) name = json_next(object, json_next(object, name));
  return json_next(object, name);
}

int64_t json_natural(Json value) {
  if (!value || value->length > MOST_DIGITS) return -1;
  int64_t number = 0;
  for (uint32_t i = 0; i < value->length; i++) {
    if (value->text[i] < '0' || value->text[i] > '9') return -1;
    number = 10 * number + (value->text[i] - '0');
  }
  return number;
}

// Strings

// The value of `\uXXXX`, or -1.
static long read_unit(const char* at, const char* end) {
  if (end - at < 6 || at[0] != '\\' || at[1] != 'u') return -1;
  char digits[5] = {at[2], at[3], at[4], at[5], '\0'};
  return strspn(digits, "0123456789abcdefABCDEF") == 4 ? strtol(digits, NULL, 16) : -1;
}

static size_t write_utf8(long point, char* bytes) {
  size_t count = point < 0x80 ? 1 : point < 0x800 ? 2 : point < 0x10000 ? 3 : 4;
  for (size_t i = count - 1; i; i--, point >>= 6) bytes[i] = (char)(0x80 | (point & 0x3F));
  bytes[0] = (char)(count == 1 ? point : (0xF00 >> count | point) & 0xFF);
  return count;
}

// Gives the bytes of one character, which are never more than those it is spelled with.
static size_t read_character(const char** at, const char* end, char* bytes) {
  static const char ESCAPES[] = "b\bf\fn\nr\rt\t";
  long point = read_unit(*at, end);
  if (point < 0) {
    bool is_escaped = **at == '\\' && end - *at > 1;
    const char* found = is_escaped && (*at)[1] >= 'a' ? strchr(ESCAPES, (*at)[1]) : NULL;
    *bytes = found ? found[1] : (*at)[is_escaped];
    *at += 1 + is_escaped;
    return 1;
  }
  long low = read_unit(*at += 6, end);
  if (point >> 10 == 0xD800 >> 10 && low >= 0xDC00 && low < 0xE000) {
    *at += 6;
    return write_utf8(0x10000 + ((point & 0x3FF) << 10 | (low & 0x3FF)), bytes);
  }
  if (point < 0xDC80 || point > 0xDCFF) return write_utf8(point, bytes);
  *bytes = (char)(point & 0xFF);  // of a name that is not UTF-8
  return 1;
}

bool json_is_text(Json value, const char* text) {
  if (!is_a(value, '"')) return false;
  for (const char *at = value->text + 1, *end = value->text + value->length - 1; at < end;) {
    char bytes[4];
    for (size_t i = 0, count = read_character(&at, end, bytes); i < count; i++, text++) {
      if (!*text || *text != bytes[i]) return false;
    }
  }
  return !*text;
}

char* json_copy_text(Json value) {
  char *text = is_a(value, '"') ? calloc(value->length, 1) : NULL, *next = text;
  if (!text) return NULL;
  for (const char *at = value->text + 1, *end = value->text + value->length - 1; at < end;) {
    next += read_character(&at, end, next);
  }
  return text;
}
