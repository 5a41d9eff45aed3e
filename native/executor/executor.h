// The executor runs step lists on a CPU. It knows nothing of ONNX Runtime or Python: a host lends it threads.

#pragma once
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "format.h"

typedef struct Program Program;

typedef struct {
  char* data;
  size_t size;
} Span;

typedef struct {
  Span memory;
  const int64_t* shape;
  size_t rank;
} Input;

typedef struct {
  int64_t* words;
  size_t count, capacity;
} Words;

// One run, as its caller sees it.
typedef struct Host {
  const Input* inputs;
  size_t input_count, output_count;
  size_t tasks;  // the most threads that may work
  size_t width;  // how many are expected to, from 1 to `tasks`

  // False stops the run. For an output that nobody reads, it leaves `memory` empty.
  bool (*allocate)(struct Host*, size_t output, const int64_t* shape, size_t rank, Span* memory);
  // Calls `task` with each number below `tasks` and waits. The calls may follow one another on one thread.
  void (*run_tasks)(struct Host*, void (*task)(void* data, size_t number), void* data);
  // Asked often, on the caller's thread. No task is under way if the run `is_idle`.
  bool (*should_stop)(struct Host*, bool is_idle);
  // If given, it gets for each dispatch: the node, the start, the end, the number of notes, and the notes.
  Words* profile;

  size_t most_joined;  // afterwards: the most tasks that were under way at once
  int64_t failure;     // afterwards: a failure's position, or -1
} Host;

// Returns what is wrong, or NULL. The weights must outlive the program, while the code need not.
const char* kiln_program_open(const char* code, size_t size, const Span* weights, size_t count, Program** program);
void kiln_program_close(Program* program);

// Returns how the run ended. Any threads may run one program at once.
int kiln_program_run(Program* program, Host* host);

// Makes room for `count` more words, and returns them. NULL without memory.
int64_t* kiln_append(Words* words, size_t count);
