// Opens a program with its kernels and weights, and closes it.

#include "program.h"

#include <stdlib.h>
#include <string.h>

#include "workspace.h"

static const char* load_kernels(Program* p) {
  size_t count = 0;
  for (size_t i = 0; i < p->library_count; p->libraries += p->library_sizes[i++]) {
    Image* image = &p->images[i];
    const char* problem = kiln_elf_load(p->libraries, (size_t)p->library_sizes[i], LIBRARY_ENTRY, image);
    if (problem) return problem;
    for (size_t n = 0; n < image->initializer_count; n++) image->initializers[n]();
    const KernelLibrary* library = ((LibraryEntry*)(uintptr_t)image->symbol)(LIBRARY_VERSION, NULL);
    if (!library) return "a library is of another version";
    if (library->import_count) return "a library imports a function";
    if (library->export_count > p->kernel_count - count) return "the libraries have too many kernels";
    for (uint32_t n = 0; n < library->export_count; n++) p->kernels[count++] = library->exports[n];
  }
  return count == p->kernel_count ? NULL : "the libraries have too few kernels";
}

static const char* open_into(Program* p, const char* code, size_t size, const Span* weights, size_t count) {
  const char* problem = kiln_program_read(code, size, p);
  if (problem) return problem;
  if (count != p->weights) return "the program takes another number of weights";
  p->weight_spans = calloc(count + 1, sizeof(Span));
  p->images = calloc(p->library_count + 1, sizeof(Image));
  p->kernels = calloc(p->kernel_count + 1, sizeof(Kernel*));
  if (!p->weight_spans || !p->images || !p->kernels) return "there is no memory for the program";
  for (size_t i = 0; i < count; i++) p->weight_spans[i] = weights[i];
  return load_kernels(p);
}

const char* kiln_program_open(const char* code, size_t size, const Span* weights, size_t count, Program** program) {
  if (!(*program = calloc(1, sizeof(Program)))) return "there is no memory for the program";
  const char* problem = open_into(*program, code, size, weights, count);
  if (problem) {
    kiln_program_close(*program);
    *program = NULL;
  }
  return problem;
}

void kiln_program_close(Program* p) {
  for (size_t i = 0; i < IDLE_WORKSPACES; i++) kiln_workspace_free(p, atomic_load(&p->idle[i]));
  for (size_t i = 0; p->images && i < p->library_count; i++) kiln_elf_unload(&p->images[i]);
  free(p->kernels);
  free(p->images);
  free(p->weight_spans);
  free(p->words);
  free(p);
}
