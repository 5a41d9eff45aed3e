// The host does not promise that its tasks run at the same time. So a task claims a workgroup only when it can start
// it, and waits only for workgroups that others have claimed. One task alone would finish the batch.
//
// Each command's workgroups are cut into ranges, one for each expected thread. A task starts with the same range of
// every command, whose operands are in its own cache, and then helps with the others.

#include "scheduler.h"

#include <stdlib.h>
#include <string.h>

#include "platform.h"

#define PARALLEL_GRAINS 4  // With less to divide, the caller is done sooner alone.
#define PLAYS_BETWEEN_COUNTS 64
#define GRAINS_BETWEEN_POLLS 256
#define SPINS_BEFORE_HELPING 32  // for a task without a range of its own
#define SPINS_BEFORE_YIELDING 4096

typedef struct {
  _Alignas(CACHE_LINE) _Atomic int64_t value;
} Counter;

typedef struct {
  Counter done;  // workgroups
  _Alignas(CACHE_LINE) atomic_bool is_stopped;
  atomic_size_t joined;
  const Batch* batch;
  Host* host;
  Command* commands;
  Counter* claims;  // for each range, the next workgroup; they only rise
  size_t tasks, width, scratch_bytes;
  const void* caller;
} Play;

typedef struct {
  Play* play;
  size_t range;
  bool is_caller;
  int64_t unpolled_grains;
  GroupState group;
} Worker;

static _Thread_local char thread_mark;
static _Alignas(16) const char NO_ENVIRONMENT[128];

int64_t* kiln_batch_add(Batch* batch, const Command* command) {
  size_t used = batch->count * sizeof(Command), start = batch->arguments.count;
  if (used == batch->commands.capacity && !kiln_block_grow(&batch->commands, 2 * used + 16 * sizeof(Command), used))
    return NULL;
  int64_t* arguments = kiln_append(&batch->arguments, command->size_count + command->buffer_count + command->note_count);
  if (!arguments) return NULL;
  Command* added = (Command*)batch->commands.data + batch->count++;
  *added = *command;
  added->grains = command->grains < 1 ? 1 : command->grains > INT32_MAX ? INT32_MAX : command->grains;
  added->first = batch->groups;
  added->after = batch->barrier;
  added->arguments = start;
  batch->groups += added->groups;
  batch->grains += added->grains;
  if (added->groups > 1) batch->divisible_grains += added->grains;
  if (added->groups > batch->widest) batch->widest = added->groups;
  return arguments;
}

void kiln_batch_barrier(Batch* batch) { batch->barrier = batch->groups; }

void kiln_batch_clear(Batch* batch) {
  batch->count = batch->arguments.count = batch->widest = 0;
  batch->groups = batch->barrier = batch->grains = batch->divisible_grains = 0;
}

void kiln_batch_free(Batch* batch) {
  kiln_block_free(&batch->commands);
  kiln_block_free(&batch->claims);
  kiln_block_free(&batch->scratch);
  free(batch->arguments.words);
}

static int64_t count_done(const Play* play) { return atomic_load_explicit(&play->done.value, memory_order_acquire); }

static bool is_stopped(const Play* play) { return atomic_load_explicit(&play->is_stopped, memory_order_relaxed); }

static void poll_host(Worker* worker, int64_t grains) {
  if (!worker->is_caller || (worker->unpolled_grains += grains) < GRAINS_BETWEEN_POLLS) return;
  worker->unpolled_grains = 0;
  Host* host = worker->play->host;
  if (host->should_stop(host, false)) atomic_store(&worker->play->is_stopped, true);
}

static void run_group(Worker* worker, const Command* command, uint32_t group) {
  const int64_t* arguments = worker->play->batch->arguments.words + command->arguments;
  _Alignas(16) DispatchState dispatch = {
      .groups_x = command->groups,
      .groups_y = 1,
      .groups_z = 1,
      .constant_count = (uint16_t)(2 * command->size_count),
      .buffer_count = (uint8_t)command->buffer_count,
      .sizes = arguments,
      .buffers = (char* const*)(arguments + command->size_count),
  };
  _Alignas(16) GroupState state = worker->group;
  state.x = group;
  command->kernel(NO_ENVIRONMENT, &dispatch, &state);
  poll_host(worker, command->grains);
}

// Returns how many workgroups it ran.
static int64_t run_range(Worker* worker, const Command* command, size_t range, size_t ranges) {
  _Atomic int64_t* next = &worker->play->claims[range].value;
  int64_t start = command->first + (int64_t)(command->groups * range / ranges);
  int64_t end = command->first + (int64_t)(command->groups * (range + 1) / ranges), count = 0;
  int64_t seen = atomic_load_explicit(next, memory_order_relaxed);
  while (seen < end && !is_stopped(worker->play)) {
    int64_t group = seen > start ? seen : start;
    if (!atomic_compare_exchange_weak_explicit(next, &seen, group + 1, memory_order_relaxed, memory_order_relaxed))
      continue;
    run_group(worker, command, (uint32_t)(group - command->first));
    count++;
    seen = group + 1;
  }
  return count;
}

static void run_command(Worker* worker, Command* command) {
  Play* play = worker->play;
  int64_t end = command->first + command->groups;
  size_t ranges = command->groups < play->width ? command->groups : play->width;
  for (int spins = 0; worker->range >= ranges && spins < SPINS_BEFORE_HELPING && count_done(play) < end; spins++)
    kiln_pause();
  // Nobody starts a command before all of the last is claimed. So when this many are done, none of its is left.
  for (size_t turn = 0; turn < ranges && count_done(play) < end; turn++) {
    int64_t count = run_range(worker, command, (worker->range + turn) % ranges, ranges);
    if (count && atomic_fetch_add_explicit(&play->done.value, count, memory_order_acq_rel) + count == end &&
        play->host->profile)
      command->ended_at = kiln_now();
  }
}

// Sleeping would help when two processes share the cores, but costs more than that beside a busy Python thread.
static void wait_for(Worker* worker, int64_t groups) {
  for (int spins = 0; count_done(worker->play) < groups && !is_stopped(worker->play);) {
    if (spins < SPINS_BEFORE_YIELDING) {
      spins++;
      kiln_pause();
    } else {
      kiln_yield();
      poll_host(worker, 1);
    }
  }
}

static Worker make_worker(Play* play, size_t task) {
  char* scratch = play->scratch_bytes ? play->batch->scratch.data + task * play->scratch_bytes : NULL;
  return (Worker){
      .play = play,
      .range = task * play->width / play->tasks,  // A small pool spreads its threads over the tasks' numbers.
      .is_caller = play->caller == &thread_mark,
      .group = {.scratch = scratch, .scratch_size = (uint32_t)play->scratch_bytes},
  };
}

static void work(void* data, size_t task) {
  Play* play = data;
  if (count_done(play) == play->batch->groups) return;
  atomic_fetch_add_explicit(&play->joined, 1, memory_order_relaxed);
  Worker worker = make_worker(play, task);
  for (Command* command = play->commands; command < play->commands + play->batch->count; command++) {
    wait_for(&worker, command->after);
    if (is_stopped(play)) return;
    run_command(&worker, command);
  }
  // Otherwise this thread could take another task, and be counted again.
  wait_for(&worker, play->batch->groups);
}

static void work_alone(Play* play) {
  Worker worker = make_worker(play, 0);
  for (Command* command = play->commands; command < play->commands + play->batch->count; command++) {
    for (uint32_t group = 0; group < command->groups && !is_stopped(play); group++) run_group(&worker, command, group);
    if (play->host->profile) command->ended_at = kiln_now();
  }
}

// In a profile, a barrier stands before each command.
static bool write_profile(const Play* play, int64_t start) {
  for (const Command* c = play->commands; c < play->commands + play->batch->count; start = c++->ended_at) {
    if (c->node < 0) continue;
    int64_t* record = kiln_append(play->host->profile, 4 + c->note_count);
    if (!record) return false;
    record[0] = c->node;
    record[1] = start;
    record[2] = c->ended_at > start ? c->ended_at : start;
    record[3] = c->note_count;
    memcpy(record + 4, play->batch->arguments.words + c->arguments + c->size_count + c->buffer_count,
           c->note_count * sizeof(int64_t));
  }
  return true;
}

static bool has_room(Block* block, size_t bytes) { return block->capacity >= bytes || kiln_block_grow(block, bytes, 0); }

static int play_all(Batch* batch, Host* host, size_t scratch_bytes) {
  bool is_parallel = host->tasks > 1 && batch->divisible_grains >= PARALLEL_GRAINS;
  // A small batch wakes no more threads than it can use. Now and then it asks all, to learn the pool's size.
  size_t all_tasks = host->tasks;
  bool is_narrow = is_parallel && batch->parallel_plays++ % PLAYS_BETWEEN_COUNTS && batch->widest < host->width;
  Play play = {
      .batch = batch,
      .host = host,
      .commands = (Command*)batch->commands.data,
      .tasks = !is_parallel ? 1 : is_narrow ? batch->widest : all_tasks,
      .width = is_narrow ? batch->widest : host->width,
      .scratch_bytes = (scratch_bytes + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE,
      .caller = &thread_mark,
  };
  if (!has_room(&batch->scratch, play.tasks * play.scratch_bytes)) return KILN_NO_MEMORY;
  int64_t start = host->profile ? kiln_now() : 0;
  if (is_parallel) {
    if (!has_room(&batch->claims, play.width * sizeof(Counter))) return KILN_NO_MEMORY;
    play.claims = (Counter*)batch->claims.data;
    for (size_t range = 0; range < play.width; range++) atomic_init(&play.claims[range].value, 0);
    host->tasks = play.tasks;
    host->run_tasks(host, work, &play);
    host->tasks = all_tasks;
    if (!is_narrow && play.joined > host->most_joined && !is_stopped(&play)) host->most_joined = play.joined;
    if (count_done(&play) < batch->groups) return KILN_STOPPED;
  } else {
    work_alone(&play);
  }
  if (is_stopped(&play)) return KILN_STOPPED;
  return !host->profile || write_profile(&play, start) ? KILN_DONE : KILN_NO_MEMORY;
}

int kiln_batch_play(Batch* batch, Host* host, size_t scratch_bytes) {
  int outcome = batch->count ? play_all(batch, host, scratch_bytes) : KILN_DONE;
  kiln_batch_clear(batch);
  return outcome;
}
