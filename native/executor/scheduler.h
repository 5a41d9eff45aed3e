// Collects kernel calls into a batch, and plays it on the host's threads.

#pragma once
#include "executor.h"
#include "kernel_abi.h"
#include "memory.h"

typedef struct {
  Kernel* kernel;
  uint32_t groups;
  uint32_t size_count, buffer_count, note_count;
  int64_t grains;  // of work; one takes about a microsecond
  int64_t node;    // for a profile, or -1

  // The batch numbers its workgroups through all commands.
  int64_t first;     // the number of this command's first
  int64_t after;     // how many must be done before it starts
  size_t arguments;  // where its sizes, buffers and notes start in `Batch.arguments`
  int64_t ended_at;
} Command;

typedef struct {
  Block commands, claims, scratch;
  Words arguments;
  size_t count;
  int64_t groups, barrier, grains, divisible_grains;
  size_t widest;  // the most workgroups of a command
  unsigned parallel_plays;
} Batch;

// Adds a command, of which the first group of fields is given. Returns room for its arguments, or NULL without memory.
int64_t* kiln_batch_add(Batch* batch, const Command* command);
void kiln_batch_barrier(Batch* batch);

// Runs the commands and empties the batch. Returns KILN_DONE, KILN_STOPPED or KILN_NO_MEMORY.
int kiln_batch_play(Batch* batch, Host* host, size_t scratch_bytes);
void kiln_batch_clear(Batch* batch);
void kiln_batch_free(Batch* batch);
