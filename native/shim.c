// The library that ONNX Runtime loads. It owns every table that ONNX Runtime calls through, so that they outlive the
// interpreter, and forwards the decisions to ortkiln.provider.

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "common.h"

// A kernel with more inputs describes them on the heap.
#define STACK_INPUTS 128

typedef struct {
  OrtEpFactory base;
  bool is_idle;
  atomic_bool is_registering;
  char name[];
} Factory;

typedef struct {
  OrtEp base;
  const char* name;
  void* session_options;
  bool layout_asked;
  bool is_idle;
  atomic_bool finished;
} Provider;

typedef struct {
  OrtNodeComputeInfo base;
  Provider* provider;
  bool on_gpu;
  size_t input_count;
  size_t inputs[];
} Kernel;

const OrtApi* kiln_api;
const char* kiln_ort_version;
KilnHooks kiln_hooks;

void* kiln_fail(const char* message) {
  // With the code for provider failures, ONNX Runtime's Python API would move the session to the CPU for good.
  return kiln_api->CreateStatus(ORT_FAIL, message);
}

// Tensors

void* kiln_describe(void* value, KilnTensor* tensor) {
  if (!value) return kiln_fail("a tensor is missing");
  TRY(kiln_api->GetTensorElementTypeAndShapeDataReference(value, &tensor->type, &tensor->shape, &tensor->rank));
  TRY(kiln_api->GetTensorSizeInBytes(value, &tensor->size));
  return kiln_api->GetTensorMutableData(value, (void**)&tensor->data);
}

// In a session without a GPU, ONNX Runtime takes every tensor for one in host memory.
static void* describe_for(const KilnCall* call, void* value, KilnTensor* tensor) {
  TRY(kiln_describe(value, tensor));
  if (call->on_gpu || (uint64_t)(uintptr_t)tensor->data >> KILN_GPU_ADDRESS_BIT != 1) return NULL;
  return kiln_fail("ortkiln: this session runs in host memory, and a tensor is on a different IREE device, a GPU");
}

void* kiln_allocate_output(KilnCall* call, size_t index, const int64_t* shape, size_t rank) {
  void* value;
  TRY(kiln_api->KernelContext_GetOutput(call->context, index, shape, rank, &value));
  return describe_for(call, value, &call->result);
}

void* kiln_locate(KilnCall* call, const int64_t* outputs, size_t output_count, uint64_t* spans) {
  for (size_t i = 0; i < call->input_count + output_count; i++) {
    if (i >= call->input_count) {
      TRY(kiln_allocate_output(call, (size_t)outputs[0], outputs + 2, (size_t)outputs[1]));
      outputs += 2 + outputs[1];
    }
    const KilnTensor* tensor = i < call->input_count ? &call->inputs[i] : &call->result;
    *spans++ = (uintptr_t)tensor->data;
    *spans++ = tensor->size;
  }
  return NULL;
}

// Kernels

// ONNX Runtime does not say when partitioning ends. The first kernel state or, without kernels, the first run does.
static void* finish(Provider* provider) {
  if (atomic_load(&provider->finished) || atomic_exchange(&provider->finished, true)) return NULL;
  RETURN_HOOK(finish, (uintptr_t)provider);
}

static void* create_state(void* self, void* context, void** state) {
  *state = NULL;
  return finish(((Kernel*)self)->provider);
}

static void release_state(void* self, void* state) {}

static void* run_kernel(Kernel* kernel, void* context, KilnTensor* inputs) {
  KilnCall call = {.context = context, .on_gpu = kernel->on_gpu, .inputs = inputs, .input_count = kernel->input_count};
  for (size_t i = 0; i < kernel->input_count; i++) {
    void* value;
    TRY(kiln_api->KernelContext_GetInput(context, kernel->inputs[i], &value));
    TRY(describe_for(&call, value, &inputs[i]));
    call.shapes_size += (1 + inputs[i].rank) * sizeof(int64_t);
  }
  int64_t* end = call.shapes = malloc(call.shapes_size + 1);
  if (!end) return kiln_fail("out of memory");
  for (size_t i = 0; i < kernel->input_count; i++) {
    *end++ = (int64_t)inputs[i].rank;
    for (size_t axis = 0; axis < inputs[i].rank; axis++) *end++ = inputs[i].shape[axis];
  }
  void* status;
  CALL_HOOK(status, compute, (uintptr_t)kernel, &call);
  free(call.shapes);
  return status;
}

static void* compute(void* self, void* state, void* context) {
  Kernel* kernel = self;
  KilnTensor few[STACK_INPUTS];
  if (kernel->input_count <= STACK_INPUTS) return run_kernel(kernel, context, few);
  KilnTensor* many = malloc(kernel->input_count * sizeof(KilnTensor));
  void* status = many ? run_kernel(kernel, context, many) : kiln_fail("out of memory");
  free(many);
  return status;
}

void* kiln_create_kernel(uintptr_t provider, const size_t* inputs, size_t input_count, bool on_gpu) {
  Kernel* kernel = malloc(sizeof(Kernel) + input_count * sizeof(size_t));
  if (!kernel) return NULL;
  kernel->base = (OrtNodeComputeInfo){
      .ort_version_supported = ORT_API_VERSION,
      .CreateState = create_state,
      .Compute = compute,
      .ReleaseState = release_state,
  };
  kernel->provider = (Provider*)provider;
  kernel->on_gpu = on_gpu;
  kernel->input_count = input_count;
  for (size_t i = 0; i < input_count; i++) kernel->inputs[i] = inputs[i];
  return kernel;
}

static void release_kernels(void* self, void** kernels, size_t count) {
  for (size_t i = 0; i < count; i++) free(kernels[i]);
}

// The provider of one session

static const char* get_provider_name(void* self) { return ((Provider*)self)->name; }

static void* get_layout(void* self, int* layout) {
  ((Provider*)self)->layout_asked = true;
  *layout = OrtEpDataLayout_NCHW;
  return NULL;
}

static void* get_capability(void* self, void* graph, void* info) {
  Provider* provider = self;
  if (provider->is_idle || !kiln_python_is_running()) return NULL;
  KilnSupport support = {.info = info, .session_options = provider->session_options};
  void* result = kiln_hooks.claim((uintptr_t)provider, graph, &support, provider->layout_asked);
  if (result != (void*)KILN_INTERRUPTED) return result;
  // ONNX Runtime ignores a failure here. Claim nothing more, so that the interrupt soon reaches the caller.
  provider->is_idle = provider->finished = true;
  return NULL;
}

static void* compile(void* self, void** graphs, void** fused_nodes, size_t count, void** kernels, void** contexts) {
  memset(kernels, 0, count * sizeof(void*));
  void* status = NULL;
  for (size_t i = 0; i < count && !status; i++) {
    CALL_HOOK(status, compile, (uintptr_t)self, graphs[i], fused_nodes[i], &kernels[i]);
  }
  if (count && !status) CALL_HOOK(status, export_contexts, (uintptr_t)self, graphs[0], fused_nodes, count, contexts);
  if (status) {
    release_kernels(self, kernels, count);
    memset(kernels, 0, count * sizeof(void*));
  }
  return status;
}

static const char* describe_code(void* self, void* graph) {
  const char* text = "";
  NOTIFY_HOOK(describe_code, (uintptr_t)self, &text);
  return text;
}

static void* start_run(void* self, void* run_options) { return finish(self); }

static void release_provider(void* factory, void* provider) {
  NOTIFY_HOOK(release_provider, (uintptr_t)provider);
  void* options = ((Provider*)provider)->session_options;
  if (options) kiln_api->ReleaseSessionOptions(options);
  free(provider);
}

static void* create_provider(void* factory, void** devices, void** metadata, size_t device_count, void* options,
                             void* logger, void** result) {
  Provider* provider = calloc(1, sizeof(Provider));
  if (!provider) return kiln_fail("out of memory");
  provider->base = (OrtEp){
      .ort_version_supported = ORT_API_VERSION,
      .GetName = get_provider_name,
      .GetPreferredDataLayout = get_layout,
      .GetCapability = get_capability,
      .Compile = compile,
      .ReleaseNodeComputeInfos = release_kernels,
      .GetCompiledModelCompatibilityInfo = describe_code,
      .OnRunStart = start_run,
      .CreateAllocator = kiln_create_session_allocator,
  };
  provider->name = ((Factory*)factory)->name;
  if (((Factory*)factory)->is_idle) {
    provider->is_idle = provider->finished = true;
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
