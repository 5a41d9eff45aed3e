#define _GNU_SOURCE
#include "interpreter.h"

#include <dlfcn.h>
#include <stddef.h>

// Functions of Python's stable ABI, found in the host process so that one build serves every Python version.
static struct {
  int (*is_initialized)(void);
  void (*set_interrupt)(void);
  int (*lock)(void);
  void (*unlock)(int);
  void* (*import)(const char*);
  void (*release)(void*);
  void (*print_error)(void*);
} python;

bool kiln_python_is_running(void) { return python.is_initialized(); }

void kiln_interrupt_python(void) { python.set_interrupt(); }

const char* kiln_import_provider(void) {
  python.is_initialized = dlsym(RTLD_DEFAULT, "Py_IsInitialized");
  if (!python.is_initialized || !python.is_initialized()) {
    return "ortkiln's provider is written in Python, and this process runs no Python interpreter";
  }
  python.set_interrupt = dlsym(RTLD_DEFAULT, "PyErr_SetInterrupt");
  python.lock = dlsym(RTLD_DEFAULT, "PyGILState_Ensure");
  python.unlock = dlsym(RTLD_DEFAULT, "PyGILState_Release");
  python.import = dlsym(RTLD_DEFAULT, "PyImport_ImportModule");
  python.release = dlsym(RTLD_DEFAULT, "Py_DecRef");
  python.print_error = dlsym(RTLD_DEFAULT, "PyErr_WriteUnraisable");

  int state = python.lock();
  void* module = python.import("ortkiln.provider.hooks");
  if (module) {
    python.release(module);
  } else {
    python.print_error(NULL);
  }
  python.unlock(state);
  return module ? NULL : "ortkiln.provider.hooks cannot be imported; the reason is on standard error";
}
