// Loads a partition's stored code: one program packs the weights, and the variants' programs are opened with them.

#include <stdlib.h>
#include <string.h>

#include "../executor/platform.h"
#include "../executor/program.h"
#include "archive.h"

#define NO_MEMORY "there is no memory for its weights"
#define BAD_RECORD "its record is not valid"
#define MOST_PACKED_BYTES ((uint64_t)1 << 46)
#define NANOSECONDS_BETWEEN_RELEASES 5000000

// Targets

static bool is_listed(const char* list, const char* name) {
  for (size_t length; *list; list += length + (list[length] != '\0')) {
    length = strcspn(list, ", ");
    if (length == strlen(name) && !memcmp(list, name, length)) return true;
  }
  return false;
}

static bool runs_here(Json target, const char* allowed) {
  char* name = json_copy_text(json_get(target, "target"));
  bool fits = name && (!allowed || is_listed(allowed, name)) && json_count(json_get(target, "needs")) &&
              json_is_text(json_get(target, "runtime"), "the executor");
  free(name);
  JSON_EACH(need, json_get(target, "needs")) {
    char* feature = json_copy_text(need);
    fits = fits && feature && kiln_processor_has(feature);
    free(feature);
  }
  return fits;
}

int64_t kiln_choose_target(Json code, const char* allowed) {
  if (json_natural(json_get(code, "version")) != KILN_CODE_VERSION) return -1;
  int64_t position = 0;
  JSON_EACH(target, json_get(code, "targets")) {
    if (runs_here(target, allowed)) return position;
    position++;
  }
  return -1;
}

Json kiln_partition_code(const KilnArchive* archive, size_t target, const char* name) {
  return json_at(json_get(json_get(kiln_content(archive, "code"), "programs"), name), target);
}

// Programs

// A program's weights are numbered through the archive's buffers, and then the packer's outputs.
typedef struct {
  const KilnArchive* archive;
  Span* outputs;
  size_t output_count;
} Sources;

static const char* open_program(const Sources* sources, Json record, Program** program) {
  const KilnArchive* archive = sources->archive;
  const KilnBytes* module = kiln_buffer(archive, json_get(record, "module"));
  Span* weights = calloc(json_count(json_get(record, "sources")) + 1, sizeof(Span));
  const char* problem = !weights ? NO_MEMORY : !module ? BAD_RECORD : NULL;
  size_t count = 0;
  JSON_EACH(source, problem ? NULL : json_get(record, "sources")) {
    const KilnBytes* stored = kiln_buffer(archive, json_at(source, 1));
    uint64_t output = (uint64_t)json_natural(json_at(source, 1));
    if (json_is_text(json_at(source, 0), "buffer") && stored) {
      weights[count++] = (Span){(char*)stored->data, stored->size};
    } else if (json_is_text(json_at(source, 0), "packed") && output < sources->output_count) {
      weights[count++] = sources->outputs[output];
    } else {
      problem = BAD_RECORD;
    }
  }
  if (!problem) problem = kiln_program_open(module->data, module->size, weights, count, program);
  free(weights);
  return problem;
}

// Packing. ONNX Runtime lends no threads while a session is made.

typedef struct {
  Host host;
  const Sources* sources;
  int64_t next_release;
} Packing;

static bool give_output(Host* host, size_t output, const int64_t* shape, size_t rank, Span* memory) {
  *memory = ((Packing*)host)->sources->outputs[output];
  return true;
}

static void run_alone(Host* host, void (*task)(void*, size_t), void* data) { task(data, 0); }

// So that the weights are never all in memory twice.
static bool release_sources(Host* host, bool is_idle) {
  Packing* packing = (Packing*)host;
  if (kiln_now() < packing->next_release) return false;
  kiln_release_archive_pages(packing->sources->archive);
  packing->next_release = kiln_now() + NANOSECONDS_BETWEEN_RELEASES;
  return false;
}

// They share one block, which gets huge pages.
static const char* place_outputs(Json lengths, Sources* sources, KilnPartition* partition) {
  if (!(sources->outputs = calloc(json_count(lengths) + 1, sizeof(Span)))) return NO_MEMORY;
  size_t total = BUFFER_ALIGNMENT;
  JSON_EACH(item, lengths) {
    uint64_t length = (uint64_t)json_natural(item);
    if (length > MOST_PACKED_BYTES || (total += kiln_aligned((size_t)length)) > MOST_PACKED_BYTES) return BAD_RECORD;
    sources->outputs[sources->output_count++].size = (size_t)length;
  }
  char* next = partition->packed = kiln_map_pages(total);
  if (!next) return NO_MEMORY;
  kiln_prefer_huge_pages(next, partition->packed_size = total);
  for (Span* output = sources->outputs; output < sources->outputs + sources->output_count; output++) {
    output->data = next;
    next += kiln_aligned(output->size);
  }
  return NULL;
}

// The packer's inputs are buffers, whose shapes it knows.
static const char* run_packer(Program* packer, Json buffers, const Sources* sources) {
  size_t count = json_count(buffers);
  Input* inputs = calloc(count + 1, sizeof(Input));
  Packing packing = {{.inputs = inputs, .output_count = sources->output_count, .tasks = 1, .width = 1}, sources, 0};
  Host* host = &packing.host;
  host->allocate = give_output;
  host->run_tasks = run_alone;
  host->should_stop = release_sources;
  JSON_EACH(position, inputs ? buffers : NULL) {
    const KilnBytes* buffer = kiln_buffer(sources->archive, position);
    if (buffer) inputs[host->input_count++].memory = (Span){(char*)buffer->data, buffer->size};
  }
  int outcome = !inputs ? KILN_NO_MEMORY : host->input_count < count ? KILN_MALFORMED : kiln_program_run(packer, host);
  free(inputs);
  kiln_release_archive_pages(sources->archive);
  return outcome == KILN_DONE ? NULL : outcome == KILN_NO_MEMORY ? NO_MEMORY : "its weights cannot be packed";
}

static const char* pack(Json record, Sources* sources, KilnPartition* partition) {
  Program* packer = NULL;
  const char* problem = open_program(sources, record, &packer);
  if (problem) return problem;
  problem = place_outputs(json_get(record, "outputs"), sources, partition);
  if (!problem) problem = run_packer(packer, json_get(record, "inputs"), sources);
  kiln_program_close(packer);
  return problem;
}

const char* kiln_load_partition(const KilnArchive* archive, size_t target, const char* name, KilnPartition* partition) {
  Json code = kiln_partition_code(archive, target, name), packer = json_get(code, "packer");
  size_t count = json_count(json_get(code, "variants"));
  *partition = (KilnPartition){.programs = calloc(count + 1, sizeof(void*))};
  Sources sources = {.archive = archive};
  const char* problem = !partition->programs ? NO_MEMORY : !count ? "it has no code for this partition" : NULL;
  if (!problem && packer) problem = pack(packer, &sources, partition);
  JSON_EACH(variant, json_get(code, "variants")) {
    Program* program = NULL;
    if (problem || (problem = open_program(&sources, variant, &program)) != NULL) break;
    partition->programs[partition->count++] = program;
  }
  free(sources.outputs);
  return problem;
}

KilnBytes kiln_find_weight(const void* program, size_t position) {
  const Program* opened = program;
  Span weight = position < opened->weights ? opened->weight_spans[position] : (Span){0};
  return (KilnBytes){weight.data, weight.size};
}

void kiln_unload_partition(KilnPartition* partition) {
  for (size_t i = 0; i < partition->count; i++) kiln_program_close(partition->programs[i]);
  free(partition->programs);
  if (partition->packed) kiln_unmap_pages(partition->packed, partition->packed_size);
  *partition = (KilnPartition){0};
}
