// A fused node of ONNX Runtime's graph. A run that fits one of its programs goes to the executor, on ONNX Runtime's own
// threads. Any other goes to the hook `compute`.

#include <stdlib.h>
#include <string.h>

#include "common.h"
#include "executor/platform.h"

// A node with more inputs describes them on the heap.
#define STACK_INPUTS 64
#define NANOSECONDS_BETWEEN_POLLS 20000000
#define MOST_PROFILE_WORDS (1 << 20)  // for one run

typedef struct Variant {
  Program* program;
  _Atomic(struct Variant*) next;
} Variant;

typedef struct {
  OrtNodeComputeInfo base;
  Provider* provider;
  KilnNodeTraits traits;
  _Atomic(Variant*) variants;  // only ever appended to
  size_t input_count, output_count;
  KilnPort ports[];  // the inputs, then the outputs
} Node;

typedef struct {
  Host host;
  KilnCall call;
  Node* node;
  void* status;  // why the host stopped the run
  int64_t next_signals, next_termination;
  uint64_t epoch;  // for kiln_poll_termination
  Program* program;  // the latest that ran, with how that ended
  int outcome;
} NodeRun;

static NodeRun* run_of(KilnCall* call) { return (NodeRun*)((char*)call - offsetof(NodeRun, call)); }

// Tensors

void* kiln_describe(void* value, KilnTensor* tensor) {
  if (!value) return kiln_fail("a tensor is missing");
  TRY(kiln_api->GetTensorElementTypeAndShapeDataReference(value, &tensor->type, &tensor->shape, &tensor->rank));
  TRY(kiln_api->GetTensorSizeInBytes(value, &tensor->size));
  return kiln_api->GetTensorMutableData(value, (void**)&tensor->data);
}

// In a session without a GPU, ONNX Runtime takes every tensor for one in host memory.
static void* describe_for(const Node* node, void* value, KilnTensor* tensor) {
  TRY(kiln_describe(value, tensor));
  if (node->traits.on_gpu || (uint64_t)(uintptr_t)tensor->data >> KILN_GPU_ADDRESS_BIT != 1) return NULL;
  return kiln_fail("ortkiln: this session runs in host memory, and a tensor is on a different IREE device, a GPU");
}

void* kiln_allocate_output(KilnCall* call, size_t index, const int64_t* shape, size_t rank) {
  void* value;
  TRY(kiln_api->KernelContext_GetOutput(call->context, index, shape, rank, &value));
  return describe_for(run_of(call)->node, value, &call->result);
}

// The executor's host

static bool allocate(Host* host, size_t output, const int64_t* shape, size_t rank, Span* memory) {
  NodeRun* run = (NodeRun*)host;
  int64_t index = run->node->ports[run->node->input_count + output].index;
  if (index < 0) return true;
  if ((run->status = kiln_allocate_output(&run->call, (size_t)index, shape, rank))) return false;
  *memory = (Span){run->call.result.data, run->call.result.size};
  return true;
}

static void run_tasks(Host* host, void (*task)(void*, size_t), void* data) {
  NodeRun* run = (NodeRun*)host;
  void* status = kiln_api->KernelContext_ParallelFor(run->call.context, (void*)(uintptr_t)task, host->tasks, 0, data);
  if (!run->status) run->status = status;
}

// Only Python's main thread handles signals. Another asks once.
static void* let_signals_in(void) {
  static _Thread_local bool is_deaf;
  if (is_deaf || !kiln_hooks_are_alive()) return NULL;  // A daemon thread's run that ended now would abort.
  RETURN_HOOK(handle_signals, &is_deaf);
}

static bool is_due(int64_t* next, int64_t now) {
  bool due = *next && now >= *next;
  if (due || !*next) *next = now + NANOSECONDS_BETWEEN_POLLS;
  return due;
}

// The rest of a long loop gets one record, of no node, which lacks its end so far.
static void close_profile(Host* host, int64_t now) {
  int64_t* record = kiln_append(host->profile, 4);
  if (!record) return;
  memcpy(record, (int64_t[]){-1, now, now, 0}, 4 * sizeof(int64_t));
  host->profile = NULL;
}

static bool should_stop(Host* host, bool is_idle) {
  NodeRun* run = (NodeRun*)host;
  int64_t now = kiln_now();
  if (is_idle && host->profile && host->profile->count > MOST_PROFILE_WORDS) close_profile(host, now);
  if (!run->status && is_due(&run->next_termination, now))
    run->status = kiln_poll_termination(&run->node->provider->runs, &run->epoch);
  if (!run->status && is_idle && is_due(&run->next_signals, now)) run->status = let_signals_in();
  return run->status;
}

// ONNX Runtime does not tell the size of its pool, so the work is divided for as many threads as have been seen.
static void choose_threads(Host* host, Provider* provider, size_t most, size_t other_runs) {
  size_t seen = atomic_load_explicit(&provider->most_joined, memory_order_relaxed);
  host->tasks = most > other_runs ? most - other_runs : 1;  // Each of those has its caller's thread.
  host->width = !seen || seen > host->tasks ? host->tasks : seen;
  if (host->width == 1 && host->tasks > 1) host->width = 2;  // Otherwise no second thread would ever be seen.
  host->most_joined = 0;
}

static void execute(NodeRun* run, Program* program) {
  Host* host = &run->host;
  Provider* provider = run->node->provider;
  Words profile = {0};
  uintptr_t profiler = (uintptr_t)kiln_profiler;
  host->profile = profiler || run->node->traits.is_profiled ? &profile : NULL;
  int64_t start = host->profile ? kiln_now() : 0;

  choose_threads(host, provider, run->node->traits.threads, atomic_fetch_add(&provider->running, 1));
  run->outcome = kiln_program_run(run->program = program, host);
  atomic_fetch_sub(&provider->running, 1);
  if (host->most_joined > atomic_load_explicit(&provider->most_joined, memory_order_relaxed))
    atomic_store_explicit(&provider->most_joined, host->most_joined, memory_order_relaxed);

  if (start && run->outcome == KILN_DONE) {
    int64_t end = kiln_now();
    if (!host->profile) profile.words[profile.count - 2] = end;
    CALL_HOOK(run->status, report_profile, profiler, (uintptr_t)program, start, end, profile.words, profile.count);
  }
  free(profile.words);
}

void* kiln_execute(KilnCall* call, void* program, int* outcome, int64_t* failure) {
  NodeRun* run = run_of(call);
  if (program != run->program) execute(run, program);
  *outcome = run->outcome;
  *failure = run->host.failure;
  void* status = run->status;
  run->status = NULL;
  return status;
}

KilnAttempt kiln_latest_attempt(KilnCall* call) {
  const NodeRun* run = run_of(call);
  return (KilnAttempt){run->program, run->outcome, run->host.failure};
}

// Runs

static void* run_node(Node* node, void* context, KilnTensor* tensors, Input* inputs) {
  NodeRun run = {
      .host = {.inputs = inputs, .input_count = node->input_count, .output_count = node->output_count},
      .call = {.context = context, .inputs = tensors},
      .node = node,
      .outcome = KILN_MISFIT,
  };
  run.host.allocate = allocate;
  run.host.run_tasks = run_tasks;
  run.host.should_stop = should_stop;
  // The hooks' side owns the programs and their weights.
  bool is_native = kiln_hooks_are_alive();
  for (size_t i = 0; i < node->input_count; i++) {
    void* value;
    TRY(kiln_api->KernelContext_GetInput(context, (size_t)node->ports[i].index, &value));
    TRY(describe_for(node, value, &tensors[i]));
    inputs[i] = (Input){{tensors[i].data, tensors[i].size}, tensors[i].shape, tensors[i].rank};
    is_native &= tensors[i].type == node->ports[i].type;
  }
  for (Variant* variant = is_native ? node->variants : NULL; variant; variant = variant->next) {
    execute(&run, variant->program);
    if (run.status || run.outcome == KILN_DONE) return run.status;
    if (run.outcome != KILN_MISFIT) break;
  }
  RETURN_HOOK(compute, (uintptr_t)node, &run.call);
}

static void* compute(void* self, void* state, void* context) {
  Node* node = self;
  if (node->input_count <= STACK_INPUTS) {
    KilnTensor tensors[STACK_INPUTS];
    Input inputs[STACK_INPUTS];
    return run_node(node, context, tensors, inputs);
  }
  KilnTensor* tensors = malloc(node->input_count * (sizeof(KilnTensor) + sizeof(Input)));
  if (!tensors) return kiln_fail("out of memory");
  void* status = run_node(node, context, tensors, (Input*)(tensors + node->input_count));
  free(tensors);
  return status;
}

// Nodes and their programs

static void* create_state(void* self, void* context, void** state) {
  *state = NULL;
  return kiln_finish(((Node*)self)->provider);
}

static void release_state(void* self, void* state) {}

void* kiln_create_node(uintptr_t provider, const KilnPort* ports, size_t inputs, size_t outputs,
                       const KilnNodeTraits* traits) {
  Node* node = calloc(1, sizeof(Node) + (inputs + outputs) * sizeof(KilnPort));
  if (!node) return NULL;
  node->base = (OrtNodeComputeInfo){
      .ort_version_supported = ORT_API_VERSION,
      .CreateState = create_state,
      .Compute = compute,
      .ReleaseState = release_state,
  };
  node->provider = (Provider*)provider;
  node->traits = *traits;
  node->input_count = inputs;
  node->output_count = outputs;
  for (size_t i = 0; i < inputs + outputs; i++) node->ports[i] = ports[i];
  return node;
}

void* kiln_node_owner(const void* node) { return ((const Node*)node)->traits.owner; }

bool kiln_add_variant(void* node, void* program) {
  Variant* added = calloc(1, sizeof(Variant));
  if (!added) return false;
  added->program = program;
  _Atomic(Variant*)* end = &((Node*)node)->variants;
  for (Variant* found = NULL; !atomic_compare_exchange_strong(end, &found, added); found = NULL) end = &found->next;
  return true;
}

void kiln_release_nodes(void* provider, void** nodes, size_t count) {
  for (size_t i = 0; i < count; i++) {
    for (Variant *variant = nodes[i] ? ((Node*)nodes[i])->variants : NULL, *next; variant; variant = next) {
      next = variant->next;
      free(variant);
    }
    free(nodes[i]);
  }
}

const char* kiln_open_program(const char* code, size_t size, const uintptr_t* weights, size_t count, void** program) {
  Span* spans = calloc(count + 1, sizeof(Span));
  if (!spans) return "out of memory";
  for (size_t i = 0; i < count; i++) spans[i] = (Span){(char*)weights[2 * i], weights[2 * i + 1]};
  const char* problem = kiln_program_open(code, size, spans, count, (Program**)program);
  free(spans);
  return problem;
}

void kiln_close_program(void* program) { kiln_program_close(program); }
