// A program that has been read and checked.

#pragma once
#include "elf.h"
#include "executor.h"
#include "kernel_abi.h"

#define IDLE_WORKSPACES 64  // Those of further concurrent runs are freed when they end.

struct Program {
  size_t weights, inputs, outputs, slots, kernel_count, scratch_bytes, library_count, register_count;
  size_t first_input, first_output, first_slot, buffer_count;
  int64_t* words;  // owns the next three
  const int64_t *library_sizes, *registers, *instructions;
  const char* libraries;  // in the caller's memory, until they are loaded

  Span* weight_spans;
  Image* images;
  Kernel** kernels;

  atomic_uint runs;
  _Atomic(struct Workspace*) idle[IDLE_WORKSPACES];
};

// Fills in the first group of fields. No operand of an instruction is then out of range. Returns what is wrong, or NULL.
const char* kiln_program_read(const char* code, size_t size, Program* program);
