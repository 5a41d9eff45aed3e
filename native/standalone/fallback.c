// The last resort for a partition: its source graph, which the archive also holds as an ONNX model, in a nested session
// of the CPU provider.

#include <stdlib.h>
#include <string.h>

#include "standalone.h"

typedef struct Fallback {
  void* session;
  size_t weight_count;
  char** names;    // of the inputs, the outputs and the weights
  void** weights;  // views of the archive
} Fallback;

void kiln_close_fallback(Fallback* fallback) {
  if (!fallback) return;
  kiln_api->ReleaseSession(fallback->session);
  for (size_t i = 0; fallback->weights && i < fallback->weight_count; i++) kiln_api->ReleaseValue(fallback->weights[i]);
  for (char** name = fallback->names; name && *name; name++) free(*name);
  free(fallback->weights);
  free(fallback->names);
  free(fallback);
}

// A tensor is its type, its shape and its buffer.
static void* view_tensor(const KilnArchive* archive, Json tensor, void* memory, void** value) {
  const KilnBytes* buffer = kiln_buffer(archive, json_at(tensor, 2));
  int64_t shape[KILN_MOST_AXES];
  size_t rank = 0;
  if (!buffer || json_count(json_at(tensor, 1)) > KILN_MOST_AXES) return kiln_refuse("a weight is not valid");
  JSON_EACH(size, json_at(tensor, 1)) shape[rank++] = json_natural(size);
  int type = (int)json_natural(json_at(tensor, 0));
  return kiln_api->CreateTensorWithDataAsOrtValue(memory, (char*)buffer->data, buffer->size, shape, rank, type, value);
}

static void* read_record(const Partition* partition, void* memory, Fallback* fallback) {
  Json names = json_get(partition->record, "names"), weights = json_get(partition->record, "weights");
  size_t count = partition->input_count + partition->output_count + json_count(weights), at = 0;
  if (json_count(names) != count) return kiln_refuse("its source graph is not valid");
  fallback->names = calloc(count + 1, sizeof(char*));
  fallback->weights = calloc(json_count(weights) + 1, sizeof(void*));
  if (!fallback->names || !fallback->weights) return NO_MEMORY;
  JSON_EACH(name, names) {
    if (!(fallback->names[at++] = json_copy_text(name))) return NO_MEMORY;
  }
  JSON_EACH(weight, weights) {
    TRY(view_tensor(&partition->opened->archive, weight, memory, &fallback->weights[fallback->weight_count++]));
  }
  return NULL;
}

static void* configure(const Partition* partition, const Fallback* fallback, void* options) {
  const Settings* settings = &partition->session->settings;
  const char** names = (const char**)fallback->names + partition->input_count + partition->output_count;
  TRY(kiln_api->SetIntraOpNumThreads(options, (int)settings->threads));
  TRY(kiln_api->SetSessionLogSeverityLevel(options, ORT_LOGGING_LEVEL_FATAL));  // The outer session reports the errors.
  // Spinning workers would take the cores from whatever runs next.
  TRY(kiln_api->AddSessionConfigEntry(options, "session.intra_op.allow_spinning", "0"));
  if (settings->flushes_subnormals) TRY(kiln_api->AddSessionConfigEntry(options, "session.set_denormal_as_zero", "1"));
  if (!fallback->weight_count) return NULL;
  // The first call serves the optimizer, with copies. The second has the session drop those.
  TRY(kiln_api->AddExternalInitializers(options, names, fallback->weights, fallback->weight_count));
  for (size_t i = 0; i < fallback->weight_count; i++) {
    TRY(kiln_api->AddInitializer(options, names[i], fallback->weights[i]));
  }
  return NULL;
}

static void* open_session(const Partition* partition, Fallback* fallback, void** environment, void** options,
                          void** memory) {
  const KilnBytes* model = kiln_buffer(&partition->opened->archive, json_get(partition->record, "model"));
  if (!model) return kiln_refuse("its source graph is not valid");
  TRY(kiln_api->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, memory));
  TRY(read_record(partition, *memory, fallback));
  TRY(kiln_api->CreateSessionOptions(options));
  TRY(configure(partition, fallback, *options));
  TRY(kiln_api->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "ortkiln", environment));  // the existing one
  return kiln_api->CreateSessionFromArray(*environment, (char*)model->data, model->size, *options, &fallback->session);
}

// Of several threads that find none, each opens one, and the first to finish keeps it.
void* kiln_open_fallback(Partition* partition) {
  if (atomic_load(&partition->fallback)) return NULL;
  Fallback *fallback = calloc(1, sizeof(Fallback)), *none = NULL;
  if (!fallback) return NO_MEMORY;
  void *environment = NULL, *options = NULL, *memory = NULL;
  void* status = open_session(partition, fallback, &environment, &options, &memory);
  kiln_api->ReleaseMemoryInfo(memory);
  kiln_api->ReleaseSessionOptions(options);
  kiln_api->ReleaseEnv(environment);  // The session that we serve keeps it alive.
  if (status || !atomic_compare_exchange_strong(&partition->fallback, &none, fallback)) kiln_close_fallback(fallback);
  return status;
}

static void* deliver(void* value, KilnPort port, KilnCall* call) {
  KilnTensor tensor;
  if (port.index < 0) return NULL;
  TRY(kiln_describe(value, &tensor));
  TRY(kiln_allocate_output(call, (size_t)port.index, tensor.shape, tensor.rank));
  if (tensor.size != call->result.size) return kiln_refuse("the CPU provider gives an output another type");
  if (tensor.size) memmove(call->result.data, tensor.data, tensor.size);
  return NULL;
}

// `values` has room for the inputs and the outputs.
static void* run(const Partition* partition, KilnCall* call, void** values) {
  const Fallback* fallback = partition->fallback;
  size_t inputs = partition->input_count, outputs = partition->output_count;
  for (size_t i = 0; i < inputs; i++) {
    TRY(kiln_api->KernelContext_GetInput(call->context, (size_t)partition->ports[i].index, &values[i]));
  }
  const char** names = (const char**)fallback->names;
  TRY(kiln_api->Run(fallback->session, NULL, names, values, inputs, names + inputs, outputs, values + inputs));
  for (size_t i = inputs; i < inputs + outputs; i++) TRY(deliver(values[i], partition->ports[i], call));
  return NULL;
}

void* kiln_run_fallback(Partition* partition, KilnCall* call) {
  TRY(kiln_open_fallback(partition));
  size_t count = partition->input_count + partition->output_count;
  void** values = calloc(count + 1, sizeof(void*));
  if (!values) return NO_MEMORY;
  void* status = run(partition, call, values);
  for (size_t i = partition->input_count; i < count; i++) kiln_api->ReleaseValue(values[i]);
  free(values);
  return status;
}
