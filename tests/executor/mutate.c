// `PROGRAM COUNT FILE...` stands in for libFuzzer, with any compiler and always with the same inputs. The target must
// accept each file and bear its truncations and COUNT mutations. Prints how many of either it accepted.

#undef malloc  // A target may have replaced it.

#include <stdbool.h>
#include <string.h>

#include "check.h"

#define MOST_BYTES (1 << 20)
#define TRUNCATIONS 512

extern size_t accepted;
int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

static bool accepts(const uint8_t* data, size_t size) {
  size_t before = accepted;
  uint8_t* exact = malloc(size);
  if (size) memcpy(exact, data, size);
  LLVMFuzzerTestOneInput(exact, size);
  free(exact);
  return accepted > before;
}

// Both formats are mostly aligned 64-bit words. Their tables lie near the start or the end.
static void mutate(uint8_t* data, size_t size, uint64_t* state) {
  static const uint64_t EDGES[] = {0, 255, 256, 4096, INT32_MAX, UINT32_MAX, 1 << 27, INT64_MAX, INT64_MIN, -8, -1};
  size_t words = size / 8, at = draw(state, draw(state, words) + 1);
  uint8_t* place = data + 8 * (draw(state, 3) ? at : words - 1 - at);
  uint64_t word;
  memcpy(&word, place, 8);
  switch (draw(state, 4)) {
    case 0: word = EDGES[draw(state, sizeof EDGES / sizeof *EDGES)]; break;
    case 1: word = draw(state, 32); break;
    case 2: word += draw(state, 5) - 2; break;
    default: word ^= (uint64_t)1 << draw(state, 64);
  }
  memcpy(place, &word, 8);
}

int main(int argc, char** argv) {
  static uint8_t original[MOST_BYTES], changed[MOST_BYTES];
  size_t truncations = 0, mutations = 0;
  for (uint64_t file = 2, state = 1; file < (uint64_t)argc; file++) {
    FILE* stream = fopen(argv[file], "rb");
    CHECK(stream);
    size_t size = fread(original, 1, MOST_BYTES, stream);
    fclose(stream);
    CHECK(accepts(original, size));
    for (size_t i = 0; i < TRUNCATIONS; i++) truncations += accepts(original, (size - 1) * i / (TRUNCATIONS - 1));
    for (int i = atoi(argv[1]); i; i--) {
      memcpy(changed, original, size);
      for (uint64_t changes = 1 + draw(&state, 3); changes; changes--) mutate(changed, size, &state);
      mutations += accepts(changed, size);
    }
  }
  printf("%zu %zu\n", truncations, mutations);
}
