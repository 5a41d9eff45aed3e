#include "interpreter.h"

#include <stddef.h>
#include <string.h>

#include "environment.h"
#include "system.h"

// Python's PyPreConfig and PyStatus, whose layouts date from 3.8.
typedef struct {
  int kind, parse_argv, isolated, use_environment, configure_locale, coerce_c_locale, coerce_c_locale_warn;
#ifdef _WIN32
  int legacy_windows_fs_encoding;
#endif
  int utf8_mode, dev_mode, allocator;
  int room_to_grow[16];
} PreConfig;

typedef struct {
  int failed;
  const char *function, *message;
  int exit_code;
} Status;

// Found at run time, so that one build serves every Python version.
#define PYTHON_FUNCTIONS(X)                                             \
  X(char*, PyBytes_AsString, (void*))                                   \
  X(void, PyErr_WriteUnraisable, (void*))                               \
  X(void*, PyEval_SaveThread, (void))                                   \
  X(int, PyGILState_Ensure, (void))                                     \
  X(void, PyGILState_Release, (int))                                    \
  X(void*, PyImport_ImportModule, (const char*))                        \
  X(void*, PyObject_CallMethod, (void*, const char*, const char*, ...)) \
  X(void, PyPreConfig_InitPythonConfig, (PreConfig*))                   \
  X(void*, PySys_GetObject, (const char*))                              \
  X(void*, PyUnicode_DecodeFSDefault, (const char*))                    \
  X(void*, PyUnicode_EncodeFSDefault, (void*))                          \
  X(void, Py_DecRef, (void*))                                           \
  X(wchar_t*, Py_DecodeLocale, (const char*, size_t*))                  \
  X(const char*, Py_GetVersion, (void))                                 \
  X(void, Py_InitializeEx, (int))                                       \
  X(int, Py_IsInitialized, (void))                                      \
  X(Status, Py_PreInitialize, (const PreConfig*))                       \
  X(void, Py_SetProgramName, (const wchar_t*))

#define DECLARE(result, name, parameters) result(*name) parameters;
static struct {
  PYTHON_FUNCTIONS(DECLARE)
} python;

bool kiln_stands_alone;

bool kiln_hooks_are_alive(void) { return kiln_stands_alone || python.Py_IsInitialized(); }

// Returns whether the library, or the process if that is NULL, has all the functions.
static bool bind_python(void* library) {
  bool complete = true;
#define BIND(result, name, parameters)                                  \
  python.name = (result(*) parameters)kiln_find_symbol(library, #name); \
  complete = complete && python.name;
  PYTHON_FUNCTIONS(BIND)
  return complete;
}

// These two need the GIL, and give NULL if an exception is set.

static void* call_function(const char* module_name, const char* name) {
  void* module = python.PyImport_ImportModule(module_name);
  void* result = module ? python.PyObject_CallMethod(module, name, NULL) : NULL;
  python.Py_DecRef(module);
  return result;
}

static void* find_installed_path(void) {
  void* text = call_function("ortkiln", "get_library_path");
  void* bytes = text ? python.PyUnicode_EncodeFSDefault(text) : NULL;
  python.Py_DecRef(text);
  return bytes;
}

// Drops the result of a step, or reports its exception.
static const char* finish_step(void* result) {
  python.Py_DecRef(result);
  if (result) return NULL;
  python.PyErr_WriteUnraisable(NULL);
  return "ortkiln's Python side cannot be imported; the reason is on standard error";
}

// Leaves this thread with the GIL. Python is never finalised: extension modules do not survive a restart.
static const char* initialize(const char* executable) {
  PreConfig config;
  python.PyPreConfig_InitPythonConfig(&config);
  config.configure_locale = 0;  // The locale is the host's.
  config.utf8_mode = 1;
  Status status = python.Py_PreInitialize(&config);
  if (status.failed) return kiln_problem("ortkiln cannot start Python: %s", status.message);
  python.Py_SetProgramName(python.Py_DecodeLocale(executable, NULL));  // Python finds its venv from this.
  python.Py_InitializeEx(/* install signal handlers */ 0);
  return NULL;
}

static const char* prepare(const char* site) {
  if (*site) {
    void* path = python.PySys_GetObject("path");
    void* result = python.PyObject_CallMethod(path, "append", "N", python.PyUnicode_DecodeFSDefault(site));
    const char* problem = finish_step(result);
    if (problem) return problem;
  }
  return finish_step(call_function("ortkiln.provider.embedding", "return_signals"));
}

static const char* start_python(void) {
  bool is_linked = bind_python(NULL);
  if (is_linked && python.Py_IsInitialized()) return NULL;

  static KilnEnvironment environment;
  const char* problem = kiln_find_environment(&environment);
#ifndef _WIN32  // Code for the executor does not run there.
  if (problem && !environment.is_required && kiln_stand_alone(problem)) return NULL;
#endif
  if (problem) return problem;
  if (!is_linked) {
    // Shared, because extension modules expect Python's functions in the process.
    void* library = kiln_load_library(environment.libpython, true);
    if (!library) return kiln_problem("ortkiln cannot load '%s': %s", environment.libpython, kiln_system_error());
    if (!bind_python(library)) return kiln_problem("'%s' is not Python's library", environment.libpython);
  }
  if (strncmp(python.Py_GetVersion(), environment.version, strlen(environment.version))) {
    return kiln_problem("ortkiln is installed for Python %sx ('%s'), but this process has loaded Python %s",
                        environment.version, environment.executable, python.Py_GetVersion());
  }
  if (python.Py_IsInitialized()) return NULL;  // The host had loaded it privately.

  problem = initialize(environment.executable);
  if (problem) return problem;
  problem = prepare(environment.site);
  python.PyEval_SaveThread();
  return problem;
}

static const char* import_or_hand_over(void** installed_entry) {
  void* path = find_installed_path();
  if (!path) return finish_step(NULL);
  void* installed = kiln_load_library(python.PyBytes_AsString(path), false);
  const char* problem = installed ? NULL : kiln_problem("ortkiln cannot load its library: %s", kiln_system_error());
  python.Py_DecRef(path);
  if (problem) return problem;
  if (kiln_find_symbol(installed, "kiln_import_provider") == (void*)kiln_import_provider) {
    return finish_step(python.PyImport_ImportModule("ortkiln.provider.hooks"));
  }
  *installed_entry = kiln_find_symbol(installed, "CreateEpFactories");
  return *installed_entry ? NULL : "ortkiln's installed library is damaged; install the package again";
}

const char* kiln_import_provider(void** installed_entry) {
  static bool is_imported;  // Sessions may then be running, and reading `python`.
  *installed_entry = NULL;
  if (is_imported || kiln_stands_alone) return NULL;
  const char* problem = start_python();
  if (problem || kiln_stands_alone) return problem;
  int state = python.PyGILState_Ensure();
  problem = import_or_hand_over(installed_entry);
  python.PyGILState_Release(state);
  is_imported = !problem && !*installed_entry;
  return problem;
}
