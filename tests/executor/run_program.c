// Runs one program, for processors that only an emulator has. Standard input holds the code, the weights, the shape and
// data of each input, and the size of an element of each output. Every list and block of bytes follows its length, and
// numbers are int64. The shape and data of each output go to standard output in the same way.

#include <stdio.h>
#include <stdlib.h>

#include "check.h"
#include "executor.h"

enum { MOST_OUTPUTS = 16 };
static Span shapes[MOST_OUTPUTS], outputs[MOST_OUTPUTS];
static size_t item_sizes[MOST_OUTPUTS];

static size_t read_number(void) {
  int64_t number;
  CHECK(fread(&number, sizeof number, 1, stdin) == 1);
  return (size_t)number;
}

static Span new_block(size_t size) {
  Span block = {aligned_alloc(64, size / 64 * 64 + 64), size};
  CHECK(block.data);
  return block;
}

static Span read_block(void) {
  Span block = new_block(read_number());
  CHECK(fread(block.data, 1, block.size, stdin) == block.size);
  return block;
}

static void write_block(Span block) {
  int64_t size = (int64_t)block.size;
  CHECK(fwrite(&size, sizeof size, 1, stdout) == 1 && fwrite(block.data, 1, block.size, stdout) == block.size);
}

static bool allocate(Host* host, size_t output, const int64_t* shape, size_t rank, Span* memory) {
  (void)host;
  size_t size = item_sizes[output];
  shapes[output] = new_block(rank * sizeof *shape);
  for (size_t i = 0; i < rank; i++) size *= (size_t)(((int64_t*)shapes[output].data)[i] = shape[i]);
  *memory = outputs[output] = new_block(size);
  return true;
}

static void run_tasks(Host* host, void (*task)(void* data, size_t number), void* data) {
  for (size_t number = 0; number < host->tasks; number++) task(data, number);
}

static bool should_stop(Host* host, bool is_idle) {
  (void)host, (void)is_idle;
  return false;
}

int main(void) {
  Span code = read_block();
  size_t count = read_number();
  Span* weights = calloc(count + 1, sizeof *weights);
  for (size_t i = 0; i < count; i++) weights[i] = read_block();
  Program* program;
  CHECK(!kiln_program_open(code.data, code.size, weights, count, &program));

  Host host = {.tasks = 2, .width = 2, .allocate = allocate, .run_tasks = run_tasks, .should_stop = should_stop};
  host.input_count = read_number();
  Input* inputs = calloc(host.input_count + 1, sizeof *inputs);
  for (size_t i = 0; i < host.input_count; i++) {
    Span shape = read_block();
    inputs[i] = (Input){read_block(), (const int64_t*)shape.data, shape.size / sizeof(int64_t)};
  }
  host.inputs = inputs;
  CHECK((host.output_count = read_number()) <= MOST_OUTPUTS);
  for (size_t i = 0; i < host.output_count; i++) item_sizes[i] = read_number();

  CHECK(kiln_program_run(program, &host) == KILN_DONE);
  for (size_t i = 0; i < host.output_count; i++) write_block(shapes[i]), write_block(outputs[i]);
  return 0;
}
