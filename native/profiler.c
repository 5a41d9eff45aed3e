// Our part in ONNX Runtime's profiler. Python keeps the kernels' times, and turns them into events at the end.

#include <stdlib.h>

#include "common.h"
#include "executor/platform.h"

typedef struct {
  OrtEpProfilerImpl base;
  int64_t origin;  // of the trace, on our clock
  bool is_started;
} Profiler;

_Thread_local void* kiln_profiler;

static void* start_profiling(void* self, int64_t elapsed) {
  ((Profiler*)self)->origin = kiln_now() - elapsed;
  ((Profiler*)self)->is_started = true;
  return NULL;
}

static void* start_event(void* self, uint64_t id) {
  kiln_profiler = self;
  return NULL;
}

static void* stop_event(void* self, uint64_t id, void* event) {
  kiln_profiler = NULL;
  return NULL;
}

static void* end_profiling(void* self, void* events) {
  if (kiln_hooks_are_alive()) RETURN_HOOK(end_trace, (uintptr_t)self, ((Profiler*)self)->origin, events);
  return NULL;
}

static void release_profiler(void* self) {
  if (((Profiler*)self)->is_started) NOTIFY_HOOK(end_trace, (uintptr_t)self, 0, NULL);
  free(self);
}

// ONNX Runtime asks for one with every session, and again with every run that is profiled by itself.
void* kiln_create_profiler(void* provider, void** result) {
  Profiler* profiler = *result = calloc(1, sizeof(Profiler));
  if (!profiler) return kiln_fail("out of memory");
  profiler->base = (OrtEpProfilerImpl){
      .ort_version_supported = KILN_PROFILER_VERSION,
      .Release = release_profiler,
      .StartProfiling = start_profiling,
      .StartEvent = start_event,
      .StopEvent = stop_event,
      .EndProfiling = end_profiling,
  };
  return NULL;
}
