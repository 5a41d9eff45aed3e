// Finds values in JSON. It takes more than is valid: what it finds is used only if the text is trusted, or is checked.

#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// A value, followed by the tokens of all that it holds. An object holds keys and values in turn.
typedef struct JsonToken {
  const char* text;  // Its first character tells its kind.
  uint32_t length;   // of a string, with its quotes, or of a number or a word
  uint32_t span;     // in tokens
} JsonToken;

// NULL stands for a value that is missing or of another kind, and every function takes it.
typedef const JsonToken* Json;

#define JSON_EACH(item, list) for (Json list_ = (list), item = json_at(list_, 0); item; item = json_next(list_, item))

// NULL unless the text is one value and there is memory. The tokens point into it. Free them.
JsonToken* json_parse(const char* text, size_t size);

Json json_get(Json object, const char* key);
Json json_at(Json list, size_t position);
Json json_next(Json list, Json item);
size_t json_count(Json list);
bool json_is_list(Json value);

// -1 unless it is a whole number that is not negative.
int64_t json_natural(Json value);
bool json_is_text(Json value, const char* text);
// A string in UTF-8, to be freed. NULL without memory too.
char* json_copy_text(Json value);
