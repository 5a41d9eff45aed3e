// What the shim and ortkiln.provider share. cffi reads this file too, so it has no includes or guards.

#define KILN_VENDOR_ID 0x1EEE

// The result of a hook that Ctrl-C cut short. Any other result is an OrtStatus, or NULL for success.
#define KILN_INTERRUPTED 1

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
  KilnTensor* inputs;
  KilnTensor result;  // of the latest kiln_allocate_output
} KilnCall;

// The provider's Python side. `provider` and `kernel` are addresses, which Python uses as keys. Every hook must be
// safe to call again after an interrupt.
typedef struct {
  void* (*list_devices)(void* factory, void** devices, size_t* count);
  void* (*create_provider)(uintptr_t provider, void* device, void* session_options, void* logger);
  void* (*claim)(uintptr_t provider, void* graph, void* support, bool layout_asked);
  void* (*compile)(uintptr_t provider, void* graph, void* fused_node, void** kernel);
  void* (*export_contexts)(uintptr_t provider, void* graph, void** fused_nodes, size_t count, void** contexts);
  void* (*finish)(uintptr_t provider);
  void* (*compute)(uintptr_t kernel, KilnCall* call);
  void* (*release_provider)(uintptr_t provider);
} KilnHooks;

extern const OrtApi* kiln_api;
extern const char* kiln_ort_version;
extern KilnHooks kiln_hooks;

// Returns a kernel whose calls gather the given inputs of its node, or NULL without memory. ONNX Runtime releases it.
void* kiln_create_kernel(uintptr_t provider, const size_t* inputs, size_t input_count);

// These return an OrtStatus.
void* kiln_describe(void* value, KilnTensor* tensor);
void* kiln_allocate_output(KilnCall* call, size_t index, const int64_t* shape, size_t rank);
