// Stands in for NVIDIA's driver, with one GPU whose memory is the host's and whose kernels do nothing.
// Like the real one, it has a stack of contexts for each thread.
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { INVALID_CONTEXT = 201, COMPUTE_CAPABILITY_MAJOR = 75, COMPUTE_CAPABILITY_MINOR = 76 };

atomic_int mock_allocations, mock_modules, mock_calls_without_context;

static char primary;
static _Thread_local void *stack[16];
static _Thread_local int depth;

int cuCtxGetCurrent(void **context) { return *context = depth ? stack[depth - 1] : NULL, 0; }
int cuCtxPushCurrent_v2(void *context) { return stack[depth++] = context, 0; }
int cuCtxPopCurrent_v2(void **context) { return depth ? (*context = stack[--depth], 0) : INVALID_CONTEXT; }
int cuCtxSetCurrent(void *context) {
  depth -= depth > 0;
  return context ? cuCtxPushCurrent_v2(context) : 0;
}

static int count(atomic_int *counter, int change) {
  if (!depth || stack[depth - 1] != &primary) return ++mock_calls_without_context, INVALID_CONTEXT;
  return *counter += change, 0;
}

static int succeed(void) { return 0; }
static int create(void **handle) { return *handle = &primary, 0; }
static int one(int *number) { return *number = 1, 0; }
static int zero(int *number) { return *number = 0, 0; }
static int name(char *text) { return strcpy(text, "Mock GPU"), 0; }
static int uuid(char *bytes) { return memset(bytes, 7, 16), 0; }
static int describe(int error, const char **text) { return *text = "an error of the mock", 0; }
static int attribute(int *value, int which) {
  return *value = which == COMPUTE_CAPABILITY_MAJOR ? 9 : which == COMPUTE_CAPABILITY_MINOR ? 0 : 65536, 0;
}
static int allocate(void **memory, size_t size) { return *memory = calloc(size, 1), count(&mock_allocations, 1); }
static int release(void *memory) { return free(memory), count(&mock_allocations, -1); }
static int same_address(void **on_device, void *on_host) { return *on_device = on_host, 0; }
static int copy(void *target, const void *source, size_t size) { return memmove(target, source, size), 0; }
static int load(void **module) { return *module = &primary, count(&mock_modules, 1); }
static int unload(void) { return count(&mock_modules, -1); }
static int call_back(void *stream, void (*function)(void *), void *data) { return function(data), 0; }

int cuGetProcAddress(const char *symbol, void **function) {
  static const struct { const char *symbol; void *function; } table[] = {
      {"cuCtxSetCurrent", cuCtxSetCurrent}, {"cuDevicePrimaryCtxRetain", create}, {"cuStreamCreate", create},
      {"cuEventCreate", create}, {"cuMemPoolCreate", create}, {"cuModuleGetFunction", create},
      {"cuDeviceGetCount", one}, {"cuDriverGetVersion", one}, {"cuDeviceGet", zero}, {"cuDeviceGetName", name},
      {"cuDeviceGetUuid", uuid}, {"cuGetErrorName", describe}, {"cuGetErrorString", describe},
      {"cuDeviceGetAttribute", attribute}, {"cuMemAlloc", allocate}, {"cuMemHostAlloc", allocate},
      {"cuMemFree", release}, {"cuMemFreeHost", release}, {"cuMemHostGetDevicePointer", same_address},
      {"cuMemcpyAsync", copy}, {"cuModuleLoadDataEx", load}, {"cuModuleUnload", unload},
      {"cuLaunchHostFunc", call_back}, {"cuGetProcAddress", cuGetProcAddress},
  };
  *function = succeed;
  for (size_t at = 0; at < sizeof table / sizeof *table; at++) {
    if (!strcmp(symbol, table[at].symbol)) *function = table[at].function;
  }
  return 0;
}
