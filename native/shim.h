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

// An input or an output of a partition.
typedef struct {
  int64_t index;  // among its fused node's; -1 for an output that nothing reads
  int type;       // of an input's elements, as the C API numbers it
} KilnPort;

typedef struct {
  size_t threads;  // the most that may work on a run
  bool on_gpu;
  bool is_profiled;
  void* owner;  // for the hooks of a host without Python
} KilnNodeTraits;

// One run of a fused node.
typedef struct {
  void* context;
  KilnTensor* inputs;
  KilnTensor result;  // of the latest kiln_allocate_output
} KilnCall;

// What ONNX Runtime gives a provider with which to claim nodes.
typedef struct {
  void* info;             // an OrtEpGraphSupportInfo
  void* session_options;  // the provider's own copy, which lasts as long as it does
} KilnSupport;

// The provider's Python side. `provider`, `node` and `allocator` are addresses, which Python uses as keys. A hook
// that NOTIFY_HOOK calls must be safe to call again after an interrupt.
typedef struct {
  void* (*list_factories)(const char* registration_name, void** factories, size_t* count);
  void* (*list_devices)(void* factory, const char* name, void** devices, size_t* count);
  void* (*create_provider)(uintptr_t provider, const char* name, void* device, void* session_options, void* logger);
  void* (*claim)(uintptr_t provider, void* graph, KilnSupport* support, bool layout_asked);
  void* (*compile)(uintptr_t provider, void* graph, void* fused_node, void** node);
  void* (*export_contexts)(uintptr_t provider, void* graph, void** fused_nodes, size_t count, void** contexts);
  void* (*describe_code)(uintptr_t provider, const char** text);
  void* (*judge_code)(void* device, const char* text, int* verdict);
  void* (*finish)(uintptr_t provider);
  void* (*compute)(uintptr_t node, KilnCall* call);
  void* (*handle_signals)(bool* is_deaf);
  void* (*report_profile)(uintptr_t profiler, uintptr_t program, int64_t start, int64_t end, const int64_t* records,
                          size_t words);                                 // profiler 0 stands for none
  void* (*end_trace)(uintptr_t profiler, int64_t origin, void* events);  // Without `events`, it is dropped.
  void* (*release_provider)(uintptr_t provider);
  void* (*find_allocator)(uintptr_t provider, void* memory_info, void** allocator);  // provider 0 stands for none
  void* (*allocate)(uintptr_t allocator, size_t size, uintptr_t* address);
  void* (*release)(uintptr_t address);
  void* (*copy)(uintptr_t source, uintptr_t target, size_t size, bool by_session);
} KilnHooks;

KILN_EXPORT extern const OrtApi* kiln_api;
KILN_EXPORT extern const char* kiln_ort_version;
KILN_EXPORT extern KilnHooks kiln_hooks;

// Returns NULL without memory. `ports` has the inputs, then the outputs. ONNX Runtime releases the node.
KILN_EXPORT void* kiln_create_node(uintptr_t provider, const KilnPort* ports, size_t inputs, size_t outputs,
                                   const KilnNodeTraits* traits);
// The node tries the program, after the earlier ones, before it calls Python. False without memory.
KILN_EXPORT bool kiln_add_variant(void* node, void* program);

// A program for the executor. `weights` has the address and the size of each. Returns what is wrong, or NULL.
KILN_EXPORT const char* kiln_open_program(const char* code, size_t size, const uintptr_t* weights, size_t count,
                                          void** program);
KILN_EXPORT void kiln_close_program(void* program);

// The fewest cores that the cgroups under `root` allow, or 0. The file `membership` names the process's groups.
KILN_EXPORT size_t kiln_cpu_quota(const char* membership, const char* root);

// These return NULL without memory. Nothing frees their results, which sessions use even after unregistering.
KILN_EXPORT void* kiln_create_factory(const char* name, bool is_idle);  // An idle one's providers claim nothing.
KILN_EXPORT void* kiln_create_allocator(void* memory_info);

// These return an OrtStatus.
KILN_EXPORT void* kiln_describe(void* value, KilnTensor* tensor);
KILN_EXPORT void* kiln_allocate_output(KilnCall* call, size_t index, const int64_t* shape, size_t rank);
// Runs a program, unless it is the latest that has run for this call, and tells how that ended.
KILN_EXPORT void* kiln_execute(KilnCall* call, void* program, int* outcome, int64_t* failure);
