// Idle workspaces lie in an array of atomic pointers. With no lock, a fork can strike at any moment.

#include "workspace.h"

#include <stdlib.h>
#include <string.h>

// A workspace is freed after this many runs that did not use it, or only for far smaller tensors.
#define PATIENCE 256
#define FAR_SMALLER 4

static Workspace* create(const Program* p) {
  Workspace* w = calloc(1, sizeof(Workspace));
  if (!w) return NULL;
  w->registers = malloc(p->register_count * sizeof(int64_t));
  w->buffers = calloc(p->buffer_count, sizeof(Buffer));
  if (!w->registers || !w->buffers) {
    kiln_workspace_free(p, w);
    return NULL;
  }
  memcpy(w->registers, p->registers, p->register_count * sizeof(int64_t));
  w->buffers[0].view = (Span){(char*)&w->status, sizeof w->status};
  for (size_t i = 0; i < p->weights; i++) w->buffers[1 + i].view = p->weight_spans[i];
  return w;
}

static Workspace* take_at(Program* p, size_t i) {
  return atomic_load_explicit(&p->idle[i], memory_order_relaxed) ? atomic_exchange(&p->idle[i], NULL) : NULL;
}

static void put_back(Program* p, Workspace* w) {
  for (size_t i = 0; i < IDLE_WORKSPACES; i++) {
    Workspace* empty = NULL;
    if (atomic_compare_exchange_strong(&p->idle[i], &empty, w)) return;
  }
  kiln_workspace_free(p, w);
}

Workspace* kiln_workspace_take(Program* p) {
  for (size_t i = 0; i < IDLE_WORKSPACES; i++) {
    Workspace* w = take_at(p, i);
    if (w) return w;
  }
  return create(p);
}

void kiln_workspace_return(Program* p, Workspace* w) {
  unsigned run = atomic_fetch_add_explicit(&p->runs, 1, memory_order_relaxed) + 1;
  if (w->largest_now >= w->largest / FAR_SMALLER) w->needed_at = run;
  if (w->largest_now > w->largest) w->largest = w->largest_now;
  w->largest_now = 0;
  put_back(p, w);
  for (size_t i = 0; run % PATIENCE == 0 && i < IDLE_WORKSPACES; i++) {
    if (!(w = take_at(p, i))) continue;
    if ((int)(run - w->needed_at) >= PATIENCE) {
      kiln_workspace_free(p, w);
    } else {
      put_back(p, w);
    }
  }
}

void kiln_workspace_free(const Program* p, Workspace* w) {
  if (!w) return;
  for (size_t i = 0; w->buffers && i < p->buffer_count; i++) kiln_block_free(&w->buffers[i].own);
  kiln_batch_free(&w->batch);
  free(w->buffers);
  free(w->registers);
  free(w);
}
