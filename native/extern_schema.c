// ONNX Runtime refuses to load a model with an unknown operator, and takes schemas only from custom operators. This
// one has any tensors as inputs and outputs, and is never run: the provider compiles its nodes.

#include "common.h"

static const char* get_name(void* self) { return "ExternDispatch"; }

// Any but the CPU provider, which would take the nodes that we leave, and try to fold constant ones.
static const char* get_provider(void* self) { return "IREE"; }

static size_t count_parameters(void* self) { return 1; }

static int get_type(void* self, size_t index) { return ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED; }

static int get_characteristic(void* self, size_t index) { return INPUT_OUTPUT_VARIADIC; }

static int get_memory_type(void* self, size_t index) { return OrtMemTypeDefault; }

static int zero(void* self) { return 0; }

static void* create_kernel(void* self, void* api, void* info, void** kernel) {
  return kiln_fail("ortkiln did not compile an ExternDispatch node, and nothing else runs one");
}

static OrtCustomOp placeholder = {
    .version = ORT_API_VERSION,
    .GetName = get_name,
    .GetExecutionProviderType = get_provider,
    .GetInputTypeCount = count_parameters,
    .GetInputType = get_type,
    .GetInputCharacteristic = get_characteristic,
    .GetInputMemoryType = get_memory_type,
    .GetVariadicInputMinArity = zero,
    .GetVariadicInputHomogeneity = zero,
    .GetOutputTypeCount = count_parameters,
    .GetOutputType = get_type,
    .GetOutputCharacteristic = get_characteristic,
    .GetVariadicOutputMinArity = zero,
    .GetVariadicOutputHomogeneity = zero,
    .CreateKernelV2 = create_kernel,
};

// Never released: session options keep a pointer to it, and can outlive the registration.
static void* domain;

void* kiln_create_domain(void) {
  if (domain) return NULL;
  TRY(kiln_api->CreateCustomOpDomain("com.iree", &domain));
  return kiln_api->CustomOpDomain_Add(domain, &placeholder);
}

void* kiln_count_domains(void* factory, size_t* count) {
  *count = 1;
  return NULL;
}

void* kiln_get_domains(void* factory, void** domains, size_t count) {
  if (count) domains[0] = domain;
  return NULL;
}
