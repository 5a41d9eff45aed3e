// A fuzz target for step lists. It runs those that the reader accepts, with stubs for kernels.
//
// The executor is built with `limited_malloc` and its like in the place of the C library's, so some allocations fail.

#undef malloc
#undef calloc
#undef realloc

#include <string.h>

#include "check.h"
#include "program.h"

#define MOST_BYTES (1 << 18)  // that opening a program, or one run, may allocate
#define MOST_POLLS 4
#define MOST_PORTS 16
#define MOST_RANK 4
#define SMALL 3  // Memory is full of this int64, so that sizes and conditions from data lead somewhere.

size_t accepted;

// Memory

static size_t bytes_left, allocations_left;

static bool may_allocate(size_t size) {
  if (size > bytes_left || !allocations_left) return false;
  bytes_left -= size;
  allocations_left--;
  return true;
}

__attribute__((no_sanitize("address", "undefined"))) static void* filled(size_t size) {
  int64_t* words = malloc(size);
  for (size_t i = 0; i < size / sizeof *words && i < 32; i++) words[i] = SMALL;
  return words;
}

void* limited_malloc(size_t size) { return may_allocate(size) ? filled(size) : NULL; }
void* limited_calloc(size_t count, size_t size) { return may_allocate(count * size) ? calloc(count, size) : NULL; }
void* limited_realloc(void* old, size_t size) { return may_allocate(size) ? realloc(old, size) : NULL; }

// Kernels: a library's bytes stand for one each.

static volatile uint64_t sink;

static int stub(const void* environment, const DispatchState* dispatch, const GroupState* group) {
  CHECK(group->x < dispatch->groups_x);
  if (group->scratch_size) group->scratch[0] = group->scratch[group->scratch_size - 1] = 1;
  if (group->x) return 0;
  for (int i = 0; i < dispatch->constant_count / 2; i++) sink ^= (uint64_t)dispatch->sizes[i];
  for (int i = 0; i < dispatch->buffer_count; i++) sink ^= (uintptr_t)dispatch->buffers[i];
  return 0;
}

static Kernel* const STUBS[256] = {[0 ... 255] = stub};
static KernelLibrary library = {.exports = STUBS};

static const KernelLibrary* entry(uint32_t version, const void* environment) { return &library; }

const char* kiln_elf_load(const char* file, size_t size, const char* symbol, Image* image) {
  *image = (Image){.symbol = (char*)(uintptr_t)entry};
  if (!size || size > sizeof STUBS / sizeof *STUBS) return "no stand-in for a library";
  sink ^= (uint64_t)(file[0] ^ file[size - 1]);
  library.export_count = (uint32_t)size;
  return NULL;
}

void kiln_elf_unload(Image* image) {}

// The host

typedef struct {
  Host host;
  Span outputs[MOST_PORTS];
  int polls;
  bool is_awkward;  // It misaligns the inputs, drops some outputs, and binds others to inputs.
} StubHost;

static bool allocate(Host* host, size_t output, const int64_t* shape, size_t rank, Span* memory) {
  StubHost* self = (StubHost*)host;
  CHECK(output < host->output_count && rank <= KILN_MOST_AXES);
  if (self->is_awkward && output % 2) return true;
  size_t size = sizeof(int64_t);
  for (size_t axis = 0; axis < rank; axis++) {
    if ((uint64_t)shape[axis] > MOST_BYTES || (size *= (size_t)shape[axis]) > MOST_BYTES) return false;
  }
  if (self->is_awkward && output < host->input_count && host->inputs[output].memory.size == size) {
    *memory = host->inputs[output].memory;
    return true;
  }
  // As in ONNX Runtime, an output that exists keeps its memory.
  if (!self->outputs[output].data) self->outputs[output] = (Span){limited_malloc(size), size};
  *memory = self->outputs[output];
  return memory->data;
}

static void run_tasks(Host* host, void (*task)(void*, size_t), void* data) {
  for (size_t number = host->tasks; number--;) task(data, number);
}

static bool should_stop(Host* host, bool is_idle) { return ++((StubHost*)host)->polls > MOST_POLLS; }

// Each input gets the rank that the program asks for first, and `size` on each axis.
static void run(Program* program, int64_t size, bool is_awkward, size_t allocations) {
  int64_t shape[MOST_RANK] = {size, size, size, size};
  Input inputs[MOST_PORTS];
  const int64_t* op = program->instructions;
  for (size_t i = 0; i < program->inputs; i++) {
    size_t rank = 0, bytes = sizeof(int64_t);
    if (*op == KILN_SHAPE) rank = op[2] <= MOST_RANK ? (size_t)op[2] : 0, op += 3 + op[2];
    for (size_t axis = 0; axis < rank; axis++) bytes *= (size_t)size;
    inputs[i] = (Input){{(char*)filled(bytes + is_awkward) + is_awkward, bytes}, shape, rank};
  }
  Words profile = {0};
  StubHost self = {.is_awkward = is_awkward};
  self.host = (Host){.inputs = inputs, .input_count = program->inputs, .output_count = program->outputs};
  self.host.allocate = allocate;
  self.host.run_tasks = run_tasks;
  self.host.should_stop = should_stop;
  self.host.tasks = is_awkward ? 1 : 3;
  self.host.width = is_awkward ? 1 : 2;
  self.host.profile = size % 2 ? NULL : &profile;

  bytes_left = MOST_BYTES;
  allocations_left = allocations;
  int outcome = kiln_program_run(program, &self.host);
  CHECK(outcome >= KILN_DONE && outcome <= KILN_MALFORMED);

  free(profile.words);
  for (size_t i = 0; i < program->outputs; i++) free(self.outputs[i].data);
  for (size_t i = 0; i < program->inputs; i++) free(inputs[i].memory.data - is_awkward);
}

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  uint64_t count = 0, state = size;
  if (size / 8 > KILN_HEADER_WEIGHTS) memcpy(&count, data + 8 * KILN_HEADER_WEIGHTS, sizeof count);
  static const int64_t weight[4] = {SMALL, 0, -1, INT64_MAX};
  Span weights[MOST_PORTS];
  for (size_t i = 0; i < MOST_PORTS; i++) weights[i] = (Span){(char*)weight, sizeof weight};

  bytes_left = MOST_BYTES;
  allocations_left = SIZE_MAX;
  Program* program;
  if (kiln_program_open((const char*)data, size, weights, count % MOST_PORTS, &program)) {
    CHECK(!program);
    return 0;
  }
  accepted++;
  if (program->inputs <= MOST_PORTS && program->outputs <= MOST_PORTS) {
    for (size_t i = 0; i < size; i += 8) state += data[i];
    run(program, 2, false, draw(&state, 16));
    run(program, 2, false, SIZE_MAX);
    run(program, 5, true, SIZE_MAX);
    run(program, 0, false, SIZE_MAX);
  }
  kiln_program_close(program);
  return 0;
}
