// Interprets a program on the caller's thread. It works out sizes and finds memory, and collects the kernel calls in a
// batch. That is played when their results are needed: for most programs once, at the end.

#include <string.h>

#include "workspace.h"

#define COPY_GRAIN 32768  // bytes
#define GRAINS_PER_COPY_GROUP 8
// A loop's batch is played when it has this much, so that its memory stays small and signals get in.
#define LOOP_COMMANDS 1024
#define LOOP_GRAINS 16384
#define JUMPS_BETWEEN_POLLS 1024

// For a function that returns how the run ends, or KILN_DONE if it goes on.
#define STEP(call)                           \
  do {                                       \
    int outcome_ = (call);                   \
    if (outcome_ != KILN_DONE) return outcome_; \
  } while (0)

typedef struct {
  const Program* program;
  Workspace* workspace;
  Host* host;
  int64_t* r;  // the registers
  Buffer* buffers;
  unsigned jumps;
  bool has_overflowed;
} Run;

// Sizes

static int64_t add(Run* run, int64_t a, int64_t b) {
  int64_t sum = (int64_t)((uint64_t)a + (uint64_t)b);
  run->has_overflowed |= ((a ^ sum) & (b ^ sum)) < 0;
  return sum;
}

static int64_t multiply(Run* run, int64_t a, int64_t b) {
  double near = (double)a * (double)b;
  run->has_overflowed |= near > 9.2e18 || near < -9.2e18;
  return (int64_t)((uint64_t)a * (uint64_t)b);
}

static int64_t divide(Run* run, int64_t a, int64_t b) {
  if (b == 0 || b == -1) return b ? multiply(run, a, -1) : a;
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

static int64_t wrap(Run* run, int64_t a, int64_t bits) {
  run->has_overflowed = false;
  return bits == 32 ? (int32_t)(uint32_t)a : a;
}

// Commands

static int finish_batch(Run* run) {
  STEP(kiln_batch_play(&run->workspace->batch, run->host, run->program->scratch_bytes));
  if (!run->workspace->status) return KILN_DONE;
  run->host->failure = (int64_t)run->workspace->status - 1;
  return KILN_FAILED;
}

static int64_t* add_command(Run* run, const Command* command) {
  if (run->host->profile) kiln_batch_barrier(&run->workspace->batch);
  return kiln_batch_add(&run->workspace->batch, command);
}

static int64_t* gather(const Run* run, const int64_t* list, int64_t* values) {
  for (int64_t i = 1; i <= list[0]; i++) *values++ = run->r[list[i]];
  return values;
}

static int64_t* put_pointer(int64_t* argument, char* pointer) {
  memcpy(argument, &pointer, sizeof pointer);
  return argument + 1;
}

static const int64_t* after(const int64_t* list) { return list + 1 + list[0]; }

static int dispatch(Run* run, const int64_t* op) {
  const int64_t *sizes = op + 4, *buffers = after(sizes), *notes = after(buffers);
  int64_t groups = run->r[op[2]];
  if (groups <= 0) return KILN_DONE;
  if (groups > INT32_MAX) return KILN_MALFORMED;
  Command command = {
      .kernel = run->program->kernels[op[0]],
      .node = op[1],
      .groups = (uint32_t)groups,
      .grains = run->r[op[3]],
      .size_count = (uint32_t)sizes[0],
      .buffer_count = (uint32_t)buffers[0],
      .note_count = (uint32_t)notes[0],
  };
  int64_t* argument = add_command(run, &command);
  if (!argument) return KILN_NO_MEMORY;
  argument = gather(run, sizes, argument);
  for (int64_t i = 1; i <= buffers[0]; i++) argument = put_pointer(argument, run->buffers[buffers[i]].view.data);
  gather(run, notes, argument);
  return KILN_DONE;
}

static int copy_kernel(const void* environment, const DispatchState* state, const GroupState* group) {
  size_t length = (size_t)state->sizes[0], part = length / state->groups_x, start = part * group->x;
  memmove(state->buffers[1] + start, state->buffers[0] + start, group->x + 1 < state->groups_x ? part : length - start);
  return 0;
}

static int copy(Run* run, Span source, Span target, uint64_t length, uint64_t offset) {
  if (!length) return KILN_DONE;
  if (length > source.size || length > target.size || offset > target.size - length) return KILN_MALFORMED;
  int64_t grains = (int64_t)(length / COPY_GRAIN);
  Command command = {.kernel = copy_kernel, .node = -1, .grains = grains, .size_count = 1, .buffer_count = 2};
  command.groups = (uint32_t)(grains / GRAINS_PER_COPY_GROUP + 1);
  int64_t* arguments = add_command(run, &command);
  if (!arguments) return KILN_NO_MEMORY;
  arguments[0] = (int64_t)length;
  put_pointer(put_pointer(arguments + 1, source.data), target.data + offset);
  return KILN_DONE;
}

static int fill_kernel(const void* environment, const DispatchState* state, const GroupState* group) {
  memcpy(state->buffers[0], state->sizes + 1, (size_t)state->sizes[0] * sizeof(int64_t));
  return 0;
}

static int fill(Run* run, Span target, const int64_t* sizes) {
  if (!sizes[0] || (size_t)sizes[0] > target.size / sizeof(int64_t)) return KILN_MALFORMED;
  Command command = {.kernel = fill_kernel, .node = -1, .groups = 1, .buffer_count = 1};
  command.size_count = (uint32_t)(1 + sizes[0]);
  int64_t* arguments = add_command(run, &command);
  if (!arguments) return KILN_NO_MEMORY;
  arguments[0] = sizes[0];
  put_pointer(gather(run, sizes, arguments + 1), target.data);
  return KILN_DONE;
}

static int read_sizes(Run* run, const Buffer* source, const int64_t* results) {
  STEP(finish_batch(run));
  if ((size_t)results[0] > source->view.size / sizeof(int64_t)) return KILN_MALFORMED;
  for (int64_t i = 0; i < results[0]; i++) memcpy(&run->r[results[1 + i]], source->view.data + 8 * i, sizeof(int64_t));
  return KILN_DONE;
}

// Memory

static int reserve(Run* run, Buffer* buffer, uint64_t length, uint64_t keep) {
  Block* own = &buffer->own;
  if (!own->data || own->capacity < length) {
    if (length > INT64_MAX / 2) return KILN_NO_MEMORY;
    if (keep > own->capacity) return KILN_MALFORMED;
    if (own->data) STEP(finish_batch(run));  // Its commands may use the old memory.
    buffer->view = (Span){0};
    // Spare memory costs nothing until it is touched.
    if (!kiln_block_grow(own, length + (keep ? length : length / 4), keep)) return KILN_NO_MEMORY;
  }
  buffer->view = (Span){own->data, own->capacity};
  if (length > run->workspace->largest_now) run->workspace->largest_now = length;
  return KILN_DONE;
}

static int allocate(Run* run, const int64_t* op) {
  int64_t shape[KILN_MOST_AXES];
  gather(run, op + 2, shape);
  Buffer* output = &run->buffers[op[0]];
  uint64_t length = (uint64_t)run->r[op[1]];
  output->view = (Span){0};
  if (!run->host->allocate(run->host, (size_t)op[0] - run->program->first_output, shape, (size_t)op[2], &output->view))
    return KILN_STOPPED;
  if (!output->view.data) return reserve(run, output, length, 0);
  return output->view.size < length ? KILN_MALFORMED : KILN_DONE;
}

static bool overlap(Span a, Span b) {
  return a.size && b.size && (uintptr_t)a.data < (uintptr_t)b.data + b.size &&
         (uintptr_t)b.data < (uintptr_t)a.data + a.size;
}

static bool is_usable(const Run* run, Span input, Span all_outputs) {
  // An element is at most 8 bytes, and divides the size.
  size_t alignment = (input.size | 8) & (0 - (input.size | 8));
  if (input.size && (uintptr_t)input.data % alignment) return false;
  for (size_t i = run->program->first_output; overlap(input, all_outputs) && i < run->program->first_slot; i++) {
    if (overlap(input, run->buffers[i].view)) return false;
  }
  return true;
}

static int bind_inputs(Run* run) {
  const Program* p = run->program;
  uintptr_t low = UINTPTR_MAX, high = 0;
  for (size_t i = p->first_output; i < p->first_slot; i++) {
    Span output = run->buffers[i].view;
    if (output.size && (uintptr_t)output.data < low) low = (uintptr_t)output.data;
    if (output.size && (uintptr_t)output.data + output.size > high) high = (uintptr_t)output.data + output.size;
  }
  for (size_t i = 0; i < p->inputs; i++) {
    Buffer* input = &run->buffers[p->first_input + i];
    Span given = run->host->inputs[i].memory;
    if (input->is_updated || is_usable(run, given, (Span){(char*)low, high > low ? high - low : 0})) continue;
    STEP(reserve(run, input, given.size, 0));
    memcpy(input->view.data, given.data, given.size);
  }
  return KILN_DONE;
}

// Instructions

static int jump_back(Run* run) {
  const Batch* batch = &run->workspace->batch;
  bool is_full = batch->count >= LOOP_COMMANDS || batch->grains >= LOOP_GRAINS;
  if (!is_full && batch->count && ++run->jumps % JUMPS_BETWEEN_POLLS) return KILN_DONE;
  STEP(finish_batch(run));
  return run->host->should_stop(run->host, true) ? KILN_STOPPED : KILN_DONE;
}

static int misfit(Run* run, int64_t failure) {
  run->host->failure = failure;
  return KILN_MISFIT;
}

static int interpret(Run* run) {
  const int64_t *start = run->program->instructions, *op = start;
  int64_t* r = run->r;
  Buffer* b = run->buffers;
  for (;;) {
    switch (*op++) {
      case KILN_ADD:    r[op[0]] = add(run, r[op[1]], r[op[2]]);              op += 3; break;
      case KILN_MUL:    r[op[0]] = multiply(run, r[op[1]], r[op[2]]);         op += 3; break;
      case KILN_DIV:    r[op[0]] = divide(run, r[op[1]], r[op[2]]);           op += 3; break;
      case KILN_MIN:    r[op[0]] = r[op[1]] < r[op[2]] ? r[op[1]] : r[op[2]]; op += 3; break;
      case KILN_MAX:    r[op[0]] = r[op[1]] > r[op[2]] ? r[op[1]] : r[op[2]]; op += 3; break;
      case KILN_LESS:   r[op[0]] = r[op[1]] < r[op[2]];                       op += 3; break;
      case KILN_EQUAL:  r[op[0]] = r[op[1]] == r[op[2]];                      op += 3; break;
      case KILN_SELECT: r[op[0]] = r[op[1]] > 0 ? r[op[2]] : r[op[3]];        op += 4; break;
      case KILN_MOVE:   r[op[0]] = r[op[1]];                                  op += 2; break;
      case KILN_WRAP:   r[op[0]] = wrap(run, r[op[1]], op[2]);                op += 3; break;
      case KILN_JUMP_UNLESS:
        if (r[*op++] > 0) {
          op++;
          break;
        }
        // fall through
      case KILN_JUMP:
        if (start + *op < op) STEP(jump_back(run));
        op = start + *op;
        break;
      case KILN_SHAPE: {
        const Input* input = &run->host->inputs[(size_t)op[0] - run->program->first_input];
        if (input->rank != (size_t)op[1]) return misfit(run, -1);
        for (size_t axis = 0; axis < input->rank; axis++) r[op[2 + axis]] = input->shape[axis];
        op = after(op + 1);
        break;
      }
      case KILN_ASSUME:
        if (r[op[0]] <= 0) return misfit(run, op[1]);
        op += 2;
        break;
      case KILN_ACCEPT:
        if (run->has_overflowed) return misfit(run, -1);
        break;
      case KILN_ALLOCATE:
        STEP(allocate(run, op));
        op = after(op + 2);
        break;
      case KILN_UPDATE: {
        Span input = b[op[0]].view, output = b[op[1]].view;
        r[op[2]] = b[op[0]].is_updated = input.data == output.data && input.size == output.size;
        op += 3;
        break;
      }
      case KILN_BIND:
        STEP(bind_inputs(run));
        break;
      case KILN_RESERVE:
        STEP(reserve(run, &b[op[0]], (uint64_t)r[op[1]], (uint64_t)r[op[2]]));
        op += 3;
        break;
      case KILN_DISPATCH:
        STEP(dispatch(run, op));
        op = after(after(after(op + 4)));
        break;
      case KILN_COPY:
        STEP(copy(run, b[op[0]].view, b[op[1]].view, (uint64_t)r[op[2]], (uint64_t)r[op[3]]));
        op += 4;
        break;
      case KILN_FILL:
        STEP(fill(run, b[op[0]].view, op + 1));
        op = after(op + 1);
        break;
      case KILN_READ:
        STEP(read_sizes(run, &b[op[0]], op + 1));
        op = after(op + 1);
        break;
      case KILN_CHECK:
        if (r[op[0]] <= 0) {
          STEP(finish_batch(run));  // An earlier kernel's failure wins.
          run->host->failure = op[1];
          return KILN_FAILED;
        }
        op += 2;
        break;
      case KILN_SWAP: {
        Buffer first = b[op[0]];
        b[op[0]] = b[op[1]];
        b[op[1]] = first;
        op += 2;
        break;
      }
      case KILN_BARRIER:
        kiln_batch_barrier(&run->workspace->batch);
        break;
      case KILN_WAIT:
        STEP(finish_batch(run));
        break;
      default:
        return finish_batch(run);
    }
  }
}

int kiln_program_run(Program* program, Host* host) {
  host->failure = -1;
  if (host->input_count != program->inputs || host->output_count != program->outputs) return KILN_MALFORMED;
  Workspace* workspace = kiln_workspace_take(program);
  if (!workspace) return KILN_NO_MEMORY;
  Run run = {program, workspace, host, workspace->registers, workspace->buffers, 0, false};
  run.r[KILN_THREADS_REGISTER] = (int64_t)host->width;
  workspace->status = 0;
  for (size_t i = 0; i < program->inputs + program->outputs; i++) {
    Buffer* port = &run.buffers[program->first_input + i];
    port->view = i < program->inputs ? host->inputs[i].memory : (Span){0};
    port->is_updated = false;
  }

  int outcome = interpret(&run);
  kiln_batch_clear(&workspace->batch);
  if (outcome == KILN_NO_MEMORY) {
    kiln_workspace_free(program, workspace);
  } else {
    kiln_workspace_return(program, workspace);
  }
  return outcome;
}
