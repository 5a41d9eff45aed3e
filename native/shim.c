// The library that ONNX Runtime loads. It owns every table that ONNX Runtime calls through, so that they outlive the
// interpreter, and forwards the decisions to ortkiln.provider.

#include <stdlib.h>
#include <string.h>

#include "common.h"

typedef struct {
  OrtEpFactory base;
  bool is_idle;
  atomic_bool is_registering;
  char name[];
} Factory;

const OrtApi* kiln_api;
const char* kiln_ort_version;
KilnHooks kiln_hooks;

void* kiln_fail(const char* message) {
  // With the code for provider failures, ONNX Runtime's Python API would move the session to the CPU for good.
  return kiln_api->CreateStatus(ORT_FAIL, message);
}

// The provider of one session

void* kiln_finish(Provider* provider) {
  if (atomic_load(&provider->finished) || atomic_exchange(&provider->finished, true)) return NULL;
  RETURN_HOOK(finish, (uintptr_t)provider);
}

static const char* get_provider_name(void* self) { return ((Provider*)self)->name; }

static void* get_layout(void* self, int* layout) {
  ((Provider*)self)->layout_asked = true;
  *layout = OrtEpDataLayout_NCHW;
  return NULL;
}

static void* get_capability(void* self, void* graph, void* info) {
  Provider* provider = self;
  if (provider->is_idle || !kiln_hooks_are_alive()) return NULL;
  KilnSupport support = {.info = info, .session_options = provider->session_options};
  void* result = kiln_hooks.claim((uintptr_t)provider, graph, &support, provider->layout_asked);
  if (result != (void*)KILN_INTERRUPTED) return result;
  // ONNX Runtime ignores a failure here. Claim nothing more, so that the interrupt soon reaches the caller.
  provider->finished = provider->is_idle = true;
  return NULL;
}

static void* compile(void* self, void** graphs, void** fused_nodes, size_t count, void** nodes, void** contexts) {
  memset(nodes, 0, count * sizeof(void*));
  void* status = NULL;
  for (size_t i = 0; i < count && !status; i++) {
    CALL_HOOK(status, compile, (uintptr_t)self, graphs[i], fused_nodes[i], &nodes[i]);
  }
  if (count && !status) CALL_HOOK(status, export_contexts, (uintptr_t)self, graphs[0], fused_nodes, count, contexts);
  if (status) {
    kiln_release_nodes(self, nodes, count);
    memset(nodes, 0, count * sizeof(void*));
  }
  return status;
}

static const char* describe_code(void* self, void* graph) {
  const char* text = "";
  NOTIFY_HOOK(describe_code, (uintptr_t)self, &text);
  return text;
}

static void* start_run(void* self, void* run_options) {
  TRY(kiln_finish(self));
  kiln_profiler = NULL;  // The event of an earlier run that was refused has never been stopped.
  kiln_begin_run(&((Provider*)self)->runs, run_options);
  return NULL;
}

static void* end_run(void* self, void* run_options, bool synchronize) {
  kiln_end_run(&((Provider*)self)->runs);
  return NULL;
}

static void release_provider(void* factory, void* provider) {
  NOTIFY_HOOK(release_provider, (uintptr_t)provider);
  void* options = ((Provider*)provider)->session_options;
  if (options) kiln_api->ReleaseSessionOptions(options);
  kiln_release_runs(&((Provider*)provider)->runs);
  free(provider);
}

static void* create_provider(void* factory, void** devices, void** metadata, size_t device_count, void* options,
                             void* logger, void** result) {
  Provider* provider = calloc(1, sizeof(Provider));
  if (!provider) return kiln_fail("out of memory");
  provider->base = (OrtEp){
      .ort_version_supported = KILN_PROFILER_VERSION,
      .GetName = get_provider_name,
      .GetPreferredDataLayout = get_layout,
      .GetCapability = get_capability,
      .Compile = compile,
      .ReleaseNodeComputeInfos = kiln_release_nodes,
      .GetCompiledModelCompatibilityInfo = describe_code,
      .OnRunStart = start_run,
      .OnRunEnd = end_run,
      .CreateProfiler = kiln_create_profiler,
      .CreateAllocator = kiln_create_session_allocator,
  };
  provider->name = ((Factory*)factory)->name;
  if (((Factory*)factory)->is_idle) {
    provider->finished = provider->is_idle = true;
    provider->base.CreateAllocator = NULL;  // The factory's serves.
    *result = provider;
    return NULL;
  }
  void* status = kiln_api->CloneSessionOptions(options, &provider->session_options);
  if (!status) CALL_HOOK(status, create_provider, (uintptr_t)provider, provider->name, devices[0], options, logger);
  if (status) {
    release_provider(factory, provider);
    return status;
  }
  *result = provider;
  return NULL;
}

// The factory. ONNX Runtime calls some optional slots without checking them for NULL.

static const char* get_factory_name(void* self) { return ((Factory*)self)->name; }

static const char* get_vendor(void* self) { return "IREE"; }

static const char* get_version(void* self) { return KILN_VERSION; }

static uint32_t get_vendor_id(void* self) { return KILN_VENDOR_ID; }

static bool is_stream_aware(void* self) { return false; }

static void* list_devices(void* self, void** hardware, size_t hardware_count, void** devices, size_t capacity,
                          size_t* count) {
  atomic_store(&((Factory*)self)->is_registering, true);
  *count = capacity;
  RETURN_HOOK(list_devices, self, get_factory_name(self), devices, count);
}

// The environment asks for its transfer right after the devices. Every later one is for a session.
static void* create_data_transfer(void* self, void** transfer) {
  *transfer = kiln_data_transfer(!atomic_exchange(&((Factory*)self)->is_registering, false));
  return NULL;
}

static void* judge_code(void* self, void** devices, size_t device_count, const char* text, int* verdict) {
  RETURN_HOOK(judge_code, devices[0], text, verdict);
}

void* kiln_create_factory(const char* name, bool is_idle) {
  size_t size = strlen(name) + 1;
  Factory* factory = malloc(sizeof(Factory) + size);
  if (!factory) return NULL;
  factory->base = (OrtEpFactory){
      .ort_version_supported = ORT_API_VERSION,
      .GetName = get_factory_name,
      .GetVendor = get_vendor,
      .GetVendorId = get_vendor_id,
      .GetVersion = get_version,
      .GetSupportedDevices = list_devices,
      .ValidateCompiledModelCompatibilityInfo = judge_code,
      .CreateEp = create_provider,
      .ReleaseEp = release_provider,
      .CreateAllocator = kiln_create_shared_allocator,
      .ReleaseAllocator = kiln_release_allocator,
      .CreateDataTransfer = create_data_transfer,
      .IsStreamAware = is_stream_aware,
      .GetNumCustomOpDomains = kiln_count_domains,
      .GetCustomOpDomains = kiln_get_domains,
  };
  factory->is_idle = is_idle;
  atomic_init(&factory->is_registering, false);
  memcpy(factory->name, name, size);
  return factory;
}

// Entry points

typedef void* CreateFactories(const char*, const OrtApiBase*, void*, void**, size_t, size_t*);

KILN_EXPORT void* CreateEpFactories(const char* name, const OrtApiBase* base, void* logger, void** factories,
                                    size_t capacity, size_t* count) {
  kiln_api = base->GetApi(ORT_API_VERSION);
  if (!kiln_api) {
    const OrtApi* oldest = base->GetApi(1);
    return oldest->CreateStatus(ORT_FAIL, "ortkiln needs ONNX Runtime 1.24 or later");
  }
  kiln_ort_version = base->GetVersionString();
  void* installed_entry;
  const char* problem = kiln_import_provider(&installed_entry);
  if (problem) return kiln_fail(problem);
  if (installed_entry) return ((CreateFactories*)installed_entry)(name, base, logger, factories, capacity, count);
  TRY(kiln_create_domain());
  *count = capacity;
  RETURN_HOOK(list_factories, name, factories, count);
}

KILN_EXPORT void* ReleaseEpFactory(void* factory) { return NULL; }
