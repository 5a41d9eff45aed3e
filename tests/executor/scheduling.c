// Runs random programs on hosts that keep only the least of their promises. For ThreadSanitizer: the kernels use plain
// memory, so a barrier that fails to order it is a race.

#include <pthread.h>
#include <string.h>
#include <unistd.h>

#include "check.h"
#include "program.h"

#define PROGRAMS 6
#define COMMANDS 24
#define MOST_GROUPS 20
#define MOST_TASKS 16
#define SCRATCH_BYTES 100
#define CALLERS 4
#define CONCURRENT_RUNS 80  // for each caller; together enough to make the program look for unused workspaces

// The kernel

enum { FIRST, PHASE, PREVIOUS_PHASE };  // its sizes: the numbers of workgroups through the program

static int mark(const void* environment, const DispatchState* dispatch, const GroupState* group) {
  char *marks = dispatch->buffers[0], *slot = dispatch->buffers[1];
  int64_t own = dispatch->sizes[FIRST] + group->x;
  CHECK(group->x < dispatch->groups_x && group->scratch_size >= SCRATCH_BYTES);
  memset(group->scratch, (char)own, SCRATCH_BYTES);
  for (int64_t i = dispatch->sizes[PREVIOUS_PHASE]; i < dispatch->sizes[PHASE]; i++) CHECK(marks[i] == 1 && slot[i] == 1);
  if (own % 37 == 0) usleep(50);  // lets others overtake, also on one core
  CHECK(!marks[own]++ && group->scratch[SCRATCH_BYTES - 1] == (char)own);
  slot[own] = 1;
  return 0;
}

static const KernelLibrary* entry(uint32_t version, const void* environment) {
  static Kernel* const exports[] = {mark};
  static const KernelLibrary library = {.export_count = 1, .exports = exports};
  return &library;
}

const char* kiln_elf_load(const char* file, size_t size, const char* symbol, Image* image) {
  *image = (Image){.symbol = (char*)(uintptr_t)entry};
  return NULL;
}

void kiln_elf_unload(Image* image) {}

// Programs

#define MOST_MARKS (COMMANDS * MOST_GROUPS)
#define NUMBER(n) (KILN_THREADS_REGISTER + 1 + (n))  // the register that holds it
#define EMIT(...) emit(&code, (int64_t[]){__VA_ARGS__}, sizeof((int64_t[]){__VA_ARGS__}))

typedef struct {
  Program* program;
  int64_t marks;
} Case;

static void emit(Words* code, const int64_t* words, size_t bytes) { memcpy(kiln_append(code, bytes / 8), words, bytes); }

static Case make_case(uint64_t state) {
  enum { OUTPUT = 1, SLOT };
  Words code = {0};
  kiln_append(&code, KILN_HEADER_WORDS);
  EMIT(0);  // the library's length
  for (int64_t r = 0; r <= NUMBER(MOST_MARKS); r++) EMIT(r - NUMBER(0));
  int64_t start = (int64_t)code.count, marks = 0, phase = 0, previous = 0;

  EMIT(KILN_ALLOCATE, OUTPUT, NUMBER(MOST_MARKS), 0);
  EMIT(KILN_RESERVE, SLOT, NUMBER(MOST_MARKS), NUMBER(0));
  for (int64_t node = 0; node < COMMANDS; node++) {
    int64_t groups = (int64_t)draw(&state, draw(&state, 3) ? MOST_GROUPS : 3), grains = draw(&state, 4) ? MOST_MARKS : 1;
    EMIT(KILN_DISPATCH, 0, node, NUMBER(groups), NUMBER(grains));
    EMIT(3, NUMBER(marks), NUMBER(phase), NUMBER(previous), 2, OUTPUT, SLOT, 0);
    marks += groups;
    if (draw(&state, 2)) continue;
    EMIT(draw(&state, 6) ? KILN_BARRIER : KILN_WAIT);
    if (marks > phase) previous = phase, phase = marks;
  }
  EMIT(KILN_END);

  int64_t header[KILN_HEADER_WORDS] = {
      [KILN_HEADER_OUTPUTS] = 1,
      [KILN_HEADER_SLOTS] = 1,
      [KILN_HEADER_KERNELS] = 1,
      [KILN_HEADER_SCRATCH] = SCRATCH_BYTES,
      [KILN_HEADER_LIBRARIES] = 1,
      [KILN_HEADER_REGISTERS] = NUMBER(MOST_MARKS) + 1,
      [KILN_HEADER_INSTRUCTIONS] = (int64_t)code.count - start,
  };
  memcpy(code.words, header, sizeof header);
  Case made = {.marks = marks};
  CHECK(!kiln_program_open((char*)code.words, 8 * code.count, NULL, 0, &made.program));
  free(code.words);
  return made;
}

// The host

typedef enum { PROMPT, LATE, BACKWARDS, CALLER_LATE, MANNERS } Manner;

typedef struct {
  Host host;
  size_t pool;  // threads, with the caller's
  Manner manner;
  int polls_left;  // before it stops the run; below 0 for never
  bool has_stopped;
  pthread_t caller;
  char marks[MOST_MARKS];

  void (*task)(void*, size_t);
  void* data;
  atomic_size_t next;
} Pool;

static bool allocate(Host* host, size_t output, const int64_t* shape, size_t rank, Span* memory) {
  *memory = (Span){((Pool*)host)->marks, MOST_MARKS};
  return true;
}

// Relaxed, so that the host orders nothing between tasks.
static void* take_tasks(void* argument) {
  Pool* pool = argument;
  bool is_caller = pthread_equal(pthread_self(), pool->caller);
  for (size_t n; (n = atomic_fetch_add_explicit(&pool->next, 1, memory_order_relaxed)) < pool->host.tasks;) {
    if (pool->manner == (is_caller ? CALLER_LATE : LATE)) usleep((unsigned)(100 * (n % 4 + 1)));
    pool->task(pool->data, pool->manner == BACKWARDS ? pool->host.tasks - 1 - n : n);
  }
  return NULL;
}

static void run_tasks(Host* host, void (*task)(void*, size_t), void* data) {
  Pool* pool = (Pool*)host;
  pool->task = task;
  pool->data = data;
  pool->next = 0;
  pthread_t threads[MOST_TASKS];
  for (size_t i = 1; i < pool->pool; i++) CHECK(!pthread_create(&threads[i], NULL, take_tasks, pool));
  take_tasks(pool);
  for (size_t i = 1; i < pool->pool; i++) CHECK(!pthread_join(threads[i], NULL));
}

static bool should_stop(Host* host, bool is_idle) {
  Pool* pool = (Pool*)host;
  CHECK(pthread_equal(pthread_self(), pool->caller));
  return pool->has_stopped |= pool->polls_left-- == 0;
}

static int run(Case c, size_t threads, size_t tasks, Manner manner, int polls, uint64_t* state) {
  Words profile = {0};
  Pool pool = {.pool = threads, .manner = manner, .polls_left = polls, .caller = pthread_self()};
  pool.host = (Host){.output_count = 1, .allocate = allocate, .run_tasks = run_tasks, .should_stop = should_stop};
  pool.host.tasks = tasks;
  pool.host.width = 1 + draw(state, tasks);
  pool.host.profile = draw(state, 4) ? NULL : &profile;

  int outcome = kiln_program_run(c.program, &pool.host);

  CHECK(outcome == (pool.has_stopped ? KILN_STOPPED : KILN_DONE));
  CHECK(pool.host.most_joined <= threads);
  for (int64_t i = 0; outcome == KILN_DONE && i < MOST_MARKS; i++) CHECK(pool.marks[i] == (i < c.marks));
  free(profile.words);
  return outcome;
}

static void* run_often(void* argument) {
  uint64_t state = 1;
  for (int i = 0; i < CONCURRENT_RUNS; i++) run(*(Case*)argument, i % 8 ? 1 : 2, 2, PROMPT, i % 5 ? -1 : 3, &state);
  return NULL;
}

int main(void) {
  static const size_t POOLS[][2] = {{1, 1}, {1, 2}, {1, 16}, {2, 2}, {2, 16}, {16, 3}, {16, 16}};  // threads, tasks
  uint64_t state = 1;
  int stopped = 0;
  for (uint64_t seed = 1; seed <= PROGRAMS; seed++) {
    Case c = make_case(seed);
    for (size_t i = 0; i < sizeof POOLS / sizeof *POOLS; i++) {
      Manner manner = (seed + i) % MANNERS;
      stopped += run(c, POOLS[i][0], POOLS[i][1], manner, (int)draw(&state, 4), &state) == KILN_STOPPED;
      run(c, POOLS[i][0], POOLS[i][1], manner, -1, &state);
    }
    kiln_program_close(c.program);
  }
  CHECK(stopped >= PROGRAMS);

  Case shared = make_case(0);
  pthread_t callers[CALLERS];
  for (int i = 0; i < CALLERS; i++) CHECK(!pthread_create(&callers[i], NULL, run_often, &shared));
  for (int i = 0; i < CALLERS; i++) CHECK(!pthread_join(callers[i], NULL));
  kiln_program_close(shared.program);
}
