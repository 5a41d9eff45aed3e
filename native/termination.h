// Finds out whether the caller of a run has set RunOptions.terminate.

#pragma once
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#define LISTED_RUNS 256

typedef struct {
  _Atomic(const void*) thread;  // that began the run, or NULL in a free entry
  _Atomic(void*) options;
  _Atomic uint64_t epoch;  // in which it began
} ListedRun;

// The runs of one session that are under way. It starts as zeros.
typedef struct {
  _Atomic uint64_t epoch;  // A node that has lasted long ends one, to tell later runs from those that may be its own.
  atomic_bool is_unreliable;  // The list has missed the start or the end of a run.
  _Atomic(struct Probe*) idle_probe;
  ListedRun list[LISTED_RUNS];
} Runs;

// For OnRunStart and OnRunEnd, between which the OrtRunOptions are alive.
void kiln_begin_run(Runs* runs, void* options);
void kiln_end_run(Runs* runs);

// Returns ONNX Runtime's own OrtStatus if the run of the node that this thread computes is terminated, or else NULL.
// It takes some microseconds. `epoch` is 0 at a node's first call.
void* kiln_poll_termination(Runs* runs, uint64_t* epoch);

void kiln_release_runs(Runs* runs);
