// The C API has no getter for the flag. But a session that is run with the same options fails if it is set.

#include <stdlib.h>
#include <string.h>

#include "common.h"
#include "executor/platform.h"

// The probe

#define PROBE_USES 1024  // Its profiler collects events for as long as it lives.

typedef struct Probe {
  void *session, *binding;
  unsigned uses;
} Probe;

// An ONNX model, in which y = Identity(x), and x is an empty constant.
static const char PROBE_MODEL[] =
    "\x08\x08" "\x42\x02\x10\x0d" "\x3a\x23"                    // IR version 8, opset 13, and a graph with:
    "\x0a\x10" "\x0a\x01x" "\x12\x01y" "\x22\x08Identity"       // a node,
    "\x12\x01g"                                                 // a name,
    "\x2a\x07" "\x08\x00" "\x10\x01" "\x42\x01x"                // an initializer
    "\x62\x03" "\x0a\x01y";                                     // and an output

static void close_probe(Probe* probe) {
  if (!probe) return;
  kiln_api->ReleaseIoBinding(probe->binding);
  kiln_api->ReleaseSession(probe->session);
  free(probe);
}

static void* open_probe(Probe* probe, void** environment, void** options, void** memory) {
  TRY(kiln_api->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "ortkiln", environment));  // the existing one
  TRY(kiln_api->CreateSessionOptions(options));
  TRY(kiln_api->SetIntraOpNumThreads(*options, 1));
  TRY(kiln_api->SetSessionLogSeverityLevel(*options, ORT_LOGGING_LEVEL_FATAL));
  TRY(kiln_api->SetSessionGraphOptimizationLevel(*options, ORT_DISABLE_ALL));
#ifndef _WIN32
  // A profiled session ignores a run's wish for a trace file. Its own file cannot be created here.
  TRY(kiln_api->EnableProfiling(*options, "/dev/null/"));
#endif
  TRY(kiln_api->CreateSessionFromArray(*environment, (void*)PROBE_MODEL, sizeof PROBE_MODEL - 1, *options,
                                       &probe->session));
  // Without a binding, the weights of a run's LoRA adapters would be passed as inputs, and refused.
  TRY(kiln_api->CreateIoBinding(probe->session, &probe->binding));
  TRY(kiln_api->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, memory));
  return kiln_api->BindOutputToDevice(probe->binding, "y", *memory);
}

static Probe* create_probe(void) {
  Probe* probe = calloc(1, sizeof(Probe));
  if (!probe) return NULL;
  void *environment = NULL, *options = NULL, *memory = NULL;
  void* status = open_probe(probe, &environment, &options, &memory);
  kiln_api->ReleaseMemoryInfo(memory);
  kiln_api->ReleaseSessionOptions(options);
  kiln_api->ReleaseEnv(environment);  // The session that we serve keeps it alive.
  if (!status) return probe;
  kiln_api->ReleaseStatus(status);
  close_probe(probe);
  return NULL;
}

// One thread has a probe at a time, and none waits for it, not even after a fork.
static void* ask_probe(Runs* runs, void* options) {
  Probe* probe = atomic_exchange(&runs->idle_probe, NULL);
  if (!probe && !(probe = create_probe())) return NULL;
  void* status = kiln_api->RunWithBinding(probe->session, options, probe->binding);
  close_probe(++probe->uses < PROBE_USES ? atomic_exchange(&runs->idle_probe, probe) : probe);
  if (!status || strstr(kiln_api->GetErrorMessage(status), "terminate flag")) return status;
  kiln_api->ReleaseStatus(status);  // The options ask for something that only the real session has.
  return NULL;
}

void kiln_release_runs(Runs* runs) { close_probe(runs->idle_probe); }

// The runs under way

static _Thread_local struct {
  Runs* runs;
  void* options;
} latest;  // Its address also identifies the thread.

// Each thread searches from a place of its own, so that threads seldom share a cache line.
static ListedRun* entry_at(Runs* runs, const void* thread, size_t step) {
  uint64_t start = (uint64_t)(uintptr_t)thread * UINT64_C(0x9E3779B97F4A7C15) >> 32;
  return &runs->list[(start + step) % LISTED_RUNS];
}

void kiln_begin_run(Runs* runs, void* options) {
  latest.runs = runs;
  latest.options = options;
  for (size_t step = 0; step < LISTED_RUNS; step++) {
    ListedRun* entry = entry_at(runs, &latest, step);
    const void* owner = NULL;
    if (atomic_compare_exchange_strong(&entry->thread, &owner, &latest)) {
      atomic_store_explicit(&entry->epoch, runs->epoch, memory_order_relaxed);
      atomic_store_explicit(&entry->options, options, memory_order_release);
      return;
    }
    if (owner == &latest) break;  // ONNX Runtime skips OnRunEnd after an exception.
  }
  runs->is_unreliable = true;
}

void kiln_end_run(Runs* runs) {
  latest.runs = NULL;
  for (size_t step = 0; step < LISTED_RUNS; step++) {
    ListedRun* entry = entry_at(runs, &latest, step);
    if (entry->thread != &latest) continue;
    while (!atomic_exchange(&entry->options, NULL)) kiln_yield();  // Another thread has borrowed them.
    atomic_store_explicit(&entry->thread, NULL, memory_order_release);
    return;
  }
}

// In ORT_PARALLEL mode a node is computed on another thread, and nothing tells for which run. So it stops once each run
// that it may belong to has been terminated or has ended.
static void* ask_about_all(Runs* runs, uint64_t epoch) {
  void* status = NULL;
  for (ListedRun* entry = runs->list; entry < runs->list + LISTED_RUNS; entry++) {
    if (!entry->thread || entry->epoch >= epoch) continue;
    if (status) kiln_api->ReleaseStatus(status);
    void* options = atomic_exchange(&entry->options, NULL);
    if (!options) return NULL;
    status = ask_probe(runs, options);
    entry->options = options;
    if (!status) return NULL;
  }
  return status;
}

void* kiln_poll_termination(Runs* runs, uint64_t* epoch) {
  if (latest.runs == runs) return ask_probe(runs, latest.options);
  if (!*epoch) *epoch = ++runs->epoch;
  return runs->is_unreliable ? NULL : ask_about_all(runs, *epoch);
}
