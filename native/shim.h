// What the shim and ortkiln.provider share. cffi reads this file too, so it has no includes or guards,
// and no macro but KILN_EXPORT.

#define KILN_VENDOR_ID 0x1EEE

// The result of a hook that Ctrl-C cut short. Any other result is an OrtStatus, or NULL for success.
#define KILN_INTERRUPTED 1

// Set in the made-up addresses of tensors on a GPU, and in none of the host's.
#define KILN_GPU_ADDRESS_BIT 62

// A tensor that ONNX Runtime owns.
typedef struct {
  char* data;
  size_t size;  // in bytes
  const int64_t* shape;
  size_t rank;
  int type;
} KilnTensor;

// One run of a fused node.
typedef struct {
  void* context;
  bool on_gpu;
  KilnTensor* inputs;
  size_t input_count;
  int64_t* shapes;     // each input's rank, followed by its sizes
  size_t shapes_size;  // in bytes
  KilnTensor result;  // of the latest kiln_allocate_output
} KilnCall;

// What ONNX Runtime gives a provider with which to claim nodes.
typedef struct {
  void* info;             // an OrtEpGraphSupportInfo
  void* session_options;  // the provider's own copy, which lasts as long as it does
} KilnSupport;

// The provider's Python side. `provider`, `kernel` and `allocator` are addresses, which Python uses as keys. A hook
// that NOTIFY_HOOK calls must be safe to call again after an interrupt.
typedef struct {
  void* (*list_factories)(const char* registration_name, void** factories, size_t* count);
  void* (*list_devices)(void* factory, const char* name, void** devices, size_t* count);
  void* (*create_provider)(uintptr_t provider, const char* name, void* device, void* session_options, void* logger);
  void* (*claim)(uintptr_t provider, void* graph, KilnSupport* support, bool layout_asked);
  void* (*compile)(uintptr_t provider, void* graph, void* fused_node, void** kernel);
  void* (*export_contexts)(uintptr_t provider, void* graph, void** fused_nodes, size_t count, void** contexts);
  void* (*describe_code)(uintptr_t provider, const char** text);
  void* (*judge_code)(void* device, const char* text, int* verdict);
  void* (*finish)(uintptr_t provider);
  void* (*compute)(uintptr_t kernel, KilnCall* call);
  void* (*release_provider)(uintptr_t provider);
  void* (*find_allocator)(uintptr_t provider, void* memory_info, void** allocator);  // provider 0 stands for none
  void* (*allocate)(uintptr_t allocator, size_t size, uintptr_t* address);
  void* (*release)(uintptr_t address);
  void* (*copy)(uintptr_t source, uintptr_t target, size_t size, bool by_session);
} KilnHooks;

KILN_EXPORT extern const OrtApi* kiln_api;
KILN_EXPORT extern const char* kiln_ort_version;
KILN_EXPORT extern KilnHooks kiln_hooks;

// Returns a kernel whose calls gather the given inputs of its node, or NULL without memory. ONNX Runtime releases it.
KILN_EXPORT void* kiln_create_kernel(uintptr_t provider, const size_t* inputs, size_t input_count, bool on_gpu);

// These return NULL without memory. Nothing frees their results, which sessions use even after unregistering.
KILN_EXPORT void* kiln_create_factory(const char* name, bool is_idle);  // An idle one's providers claim nothing.
KILN_EXPORT void* kiln_create_allocator(void* memory_info);

// These return an OrtStatus.
KILN_EXPORT void* kiln_describe(void* value, KilnTensor* tensor);
KILN_EXPORT void* kiln_allocate_output(KilnCall* call, size_t index, const int64_t* shape, size_t rank);
// Allocates the outputs, each given as its index, rank and sizes. Lists the address and size of every input and output.
KILN_EXPORT void* kiln_locate(KilnCall* call, const int64_t* outputs, size_t output_count, uint64_t* spans);
