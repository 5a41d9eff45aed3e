// The memory of one run at a time. A program keeps it for the next, so that runs of known sizes allocate nothing.

#pragma once
#include "program.h"
#include "scheduler.h"

typedef struct {
  Span view;     // what instructions use
  Block own;     // of a slot; also for the copy of an input, and for an output that nobody reads
  bool is_updated;  // of an input: an output extends it where it lies
} Buffer;

typedef struct Workspace {
  int64_t* registers;
  Buffer* buffers;
  int32_t status;
  Batch batch;
  size_t largest, largest_now;  // the longest that a run has reserved, and that this one has
  unsigned needed_at;           // the latest run that came near `largest`
} Workspace;

// NULL without memory.
Workspace* kiln_workspace_take(Program* program);
void kiln_workspace_return(Program* program, Workspace* workspace);
void kiln_workspace_free(const Program* program, Workspace* workspace);
