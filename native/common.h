// What the shim's source files share.

#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
#define KILN_EXPORT __declspec(dllexport)
#else
#define KILN_EXPORT __attribute__((visibility("default")))
#endif

#include "executor/executor.h"
#include "interpreter.h"
#include "ort_abi.h"
#include "shim.h"
#include "termination.h"

// The first API with OrtEp.CreateProfiler. An earlier release ignores that slot.
#define KILN_PROFILER_VERSION 25

#define TRY(call)                \
  do {                           \
    void* failure = (call);      \
    if (failure) return failure; \
  } while (0)

// Sessions can outlive the interpreter, and calling a hook then would crash. A hook that Ctrl-C cuts short fails, and
// Python's side replaces the error that ONNX Runtime then raises.
#define CALL_HOOK(status, name, ...)                                                                     \
  do {                                                                                                   \
    (status) = kiln_hooks_are_alive() ? kiln_hooks.name(__VA_ARGS__) : kiln_fail("Python has exited"); \
    if ((status) == (void*)KILN_INTERRUPTED) (status) = kiln_fail("ortkiln: interrupted");               \
  } while (0)

#define RETURN_HOOK(name, ...)             \
  do {                                     \
    void* status_;                         \
    CALL_HOOK(status_, name, __VA_ARGS__); \
    return status_;                        \
  } while (0)

// For a callback that cannot report a failure. If Ctrl-C cuts it short, it runs again.
#define NOTIFY_HOOK(name, ...)                                                      \
  do {                                                                              \
    void* status_ = kiln_hooks_are_alive() ? kiln_hooks.name(__VA_ARGS__) : NULL; \
    if (status_ == (void*)KILN_INTERRUPTED) CALL_HOOK(status_, name, __VA_ARGS__);  \
    if (status_) kiln_api->ReleaseStatus(status_);                                  \
  } while (0)

typedef struct {
  OrtEp base;
  const char* name;
  void* session_options;
  bool layout_asked;
  bool is_idle;
  atomic_bool finished;
  atomic_size_t running;      // runs in the executor
  atomic_size_t most_joined;  // threads that have worked on one of them at once
  Runs runs;
  struct Session* standalone;  // in a host without Python
} Provider;

// Returns an OrtStatus.
void* kiln_fail(const char* message);

// ONNX Runtime does not say when partitioning ends. The first node's state or, without nodes, the first run does.
void* kiln_finish(Provider* provider);

// The latest program that a run has tried, and how that ended. A run that has tried none does not fit.
typedef struct {
  const Program* program;
  int outcome;
  int64_t failure;
} KilnAttempt;

// From node.c. The first is a slot of OrtEp.
void kiln_release_nodes(void* provider, void** nodes, size_t count);
void* kiln_node_owner(const void* node);
KilnAttempt kiln_latest_attempt(KilnCall* call);

// From profiler.c: a slot of OrtEp, and the profiler that times the node which this thread computes, if one does.
void* kiln_create_profiler(void* provider, void** profiler);
extern _Thread_local void* kiln_profiler;

// Slots of OrtEpFactory and OrtEp, from memory.c.
void* kiln_create_shared_allocator(void* factory, void* memory_info, void* options, void** allocator);
void* kiln_create_session_allocator(void* provider, void* memory_info, void** allocator);
void kiln_release_allocator(void* factory, void* allocator);

// The OrtDataTransferImpl of sessions, or that of the environment.
void* kiln_data_transfer(bool of_session);

// From extern_schema.c: makes the domain of ExternDispatch once, and the slots of OrtEpFactory that offer it.
void* kiln_create_domain(void);
void* kiln_count_domains(void* factory, size_t* count);
void* kiln_get_domains(void* factory, void** domains, size_t count);
