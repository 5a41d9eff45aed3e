// Makes a fused node of an EPContext node, and deals with the runs that its programs do not finish.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "standalone.h"

#define ALTERED "it was altered: the node's inputs and outputs are not those of its partition"
#define MISFIT "the shapes or types of a run's inputs fit none of the compiled model's programs"

// Ports

static int64_t position_among(void** values, size_t count, const char* name) {
  for (size_t i = 0; i < count; i++) {
    if (!strcmp(kiln_value_name(values[i]), name)) return (int64_t)i;
  }
  return -1;
}

// By name, as a fused node has another order. Code trusts the types: given narrower ones, it would run off their ends.
static void* bind_ports(void* node, void* fused_node, bool of_outputs, Json types, KilnPort* ports) {
  void **own = NULL, **fused = NULL;
  size_t own_count = 0, fused_count = 0, at = 0;
  void* status = kiln_list_ports(node, of_outputs, &own, &own_count);
  if (!status) status = kiln_list_ports(fused_node, of_outputs, &fused, &fused_count);
  bool fits = !status && (of_outputs ? own_count == json_count(types) : own_count >= json_count(types));
  JSON_EACH(type, fits ? types : NULL) {
    ports[at] = (KilnPort){position_among(fused, fused_count, kiln_value_name(own[at])), kiln_element_type(own[at])};
    fits = fits && ports[at].type == json_natural(type) && (of_outputs || ports[at].index >= 0);
    at++;
  }
  free(own);
  free(fused);
  return status || fits ? status : kiln_refuse(ALTERED);
}

// Weights from AddInitializer

// ONNX Runtime has no getter for them, but refuses to add a name twice.
static void* find_supplied(void* options, void* stand_in, Json names) {
  JSON_EACH(item, names) {
    char* name = json_copy_text(item);
    void* refusal = name ? kiln_api->AddInitializer(options, name, stand_in) : NULL;
    void* status = refusal ? kiln_refuse("AddInitializer replaces its weight '%s', which needs Python", name) : NULL;
    kiln_api->ReleaseStatus(refusal);
    free(name);
    TRY(status);
  }
  return NULL;
}

static void* refuse_supplied(const Provider* provider, Json names) {
  void *options = NULL, *memory = NULL, *stand_in = NULL;
  void* status = kiln_api->CloneSessionOptions(provider->session_options, &options);
  if (!status) status = kiln_api->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &memory);
  if (!status) {
    status = kiln_api->CreateTensorWithDataAsOrtValue(memory, NULL, 0, &(int64_t){0}, 1,
                                                      ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &stand_in);
  }
  if (!status) status = find_supplied(options, stand_in, names);
  kiln_api->ReleaseSessionOptions(options);
  kiln_api->ReleaseValue(stand_in);
  kiln_api->ReleaseMemoryInfo(memory);
  return status;
}

// Loading

static const char* why_not_on_cpu(const Partition* partition) {
  if (!partition->session->settings.allows_fallback) return "fallback to the CPU provider is disabled";
  return json_get(partition->record, "model") ? NULL : "the CPU provider cannot run its nodes";
}

static bool is_first_warning(Session* session) { return !atomic_exchange(&session->has_warned, true); }

static void* leave_to_cpu(Partition* partition, void* node) {
  char *made_for = kiln_read_text(node, "hardware_architecture"), cause[512];
  snprintf(cause, sizeof cause, "none of its code, which is for '%s', can run here without Python",
           made_for ? made_for : "");
  free(made_for);
  if (why_not_on_cpu(partition)) return kiln_refuse("%s, and %s", cause, why_not_on_cpu(partition));
  Session* session = partition->session;
  if (is_first_warning(session))
    kiln_warn(session->logger, "ortkiln runs a compiled model's graph on the CPU provider, because %s", cause);
  return kiln_open_fallback(partition);
}

static void* load(Provider* provider, const Opened* opened, const char* name, void* node, void* fused_node) {
  Session* session = provider->standalone;
  Json record = json_get(json_get(kiln_content(&opened->archive, "code"), "partitions"), name);
  if (!record) return kiln_refuse("it was altered: its archive has no partition '%s'", name);
  Json inputs = json_get(record, "input_types"), outputs = json_get(record, "output_types");
  Partition* partition = calloc(1, sizeof(Partition) + (json_count(inputs) + json_count(outputs)) * sizeof(KilnPort));
  if (!partition) return NO_MEMORY;
  *partition = (Partition){.next = session->partitions, .session = session, .opened = opened, .record = record};
  session->partitions = partition;
  partition->input_count = json_count(inputs);
  partition->output_count = json_count(outputs);
  TRY(bind_ports(node, fused_node, false, inputs, partition->ports));
  TRY(bind_ports(node, fused_node, true, outputs, partition->ports + partition->input_count));
  TRY(refuse_supplied(provider, json_get(record, "constants")));
  if (opened->target >= 0)
    partition->variants = json_get(kiln_partition_code(&opened->archive, (size_t)opened->target, name), "variants");
  if (!json_count(partition->variants)) return leave_to_cpu(partition, node);
  const char* problem = kiln_load_partition(&opened->archive, (size_t)opened->target, name, &partition->loaded);
  return problem ? kiln_refuse("its code does not load (%s)", problem) : NULL;
}

void* kiln_create_partition(Provider* provider, void* node, void* fused_node, void** result) {
  Session* session = provider->standalone;
  const Opened* opened;
  TRY(kiln_find_archive(session, node, &opened));
  char* name = kiln_read_text(node, "partition_name");
  void* status = load(provider, opened, name ? name : "", node, fused_node);
  free(name);
  TRY(status);
  Partition* made = session->partitions;
  KilnNodeTraits traits = {.threads = session->settings.threads, .owner = made};
  if (!(*result = kiln_create_node((uintptr_t)provider, made->ports, made->input_count, made->output_count, &traits)))
    return NO_MEMORY;
  for (size_t i = 0; i < made->loaded.count; i++) {
    if (!kiln_add_variant(*result, made->loaded.programs[i])) return NO_MEMORY;
  }
  return NULL;
}

void kiln_close_partitions(Session* session) {
  for (Partition* partition; (partition = session->partitions) != NULL; free(partition)) {
    session->partitions = partition->next;
    kiln_close_fallback(partition->fallback);
    kiln_unload_partition(&partition->loaded);
  }
}

// Runs

static void* report_failure(const Partition* partition, const KilnAttempt* attempt) {
  size_t variant = 0;
  while (variant < partition->loaded.count && partition->loaded.programs[variant] != attempt->program) variant++;
  Json guard = json_get(json_at(partition->variants, variant), "guard");
  Json failure = json_at(json_get(guard, "failures"), (size_t)attempt->failure);
  char *origin = json_copy_text(json_at(failure, 0)), *message = json_copy_text(json_at(failure, 1));
  // The sizes that belong there are formulas, which only Python works out.
  for (char* gap = message; gap && (gap = strstr(gap, "{}")) != NULL;) {
    *gap++ = '?';
    memmove(gap, gap + 1, strlen(gap));
  }
  void* status = kiln_refuse("%s: %s", origin ? origin : "a node", message ? message : "a check of its inputs failed");
  free(origin);
  free(message);
  return status;
}

void* kiln_answer_run(Partition* partition, KilnCall* call) {
  if (!partition->loaded.count) return kiln_run_fallback(partition, call);
  KilnAttempt attempt = kiln_latest_attempt(call);
  if (attempt.outcome == KILN_FAILED) return report_failure(partition, &attempt);
  if (attempt.outcome == KILN_NO_MEMORY) return kiln_refuse("there is not enough memory for a run with these inputs");
  if (attempt.outcome != KILN_MISFIT) return kiln_refuse("the sizes that follow from these inputs are too large");
  const char* obstacle = why_not_on_cpu(partition);
  if (json_get(partition->record, "is_unguarded")) obstacle = "the CPU provider may crash on them";
  if (obstacle) return kiln_refuse(MISFIT ". Compiling another needs Python, and %s", obstacle);
  TRY(kiln_run_fallback(partition, call));
  if (is_first_warning(partition->session))
    kiln_warn(partition->session->logger, "ortkiln: " MISFIT "; the CPU provider runs it for them");
  return NULL;
}
