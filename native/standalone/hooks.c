// What the shim calls in place of provider/hooks.py. The hooks for GPUs' memory stay empty, as no device has any.

#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "../system.h"
#include "standalone.h"

enum { LOCAL_TASK, LOCAL_SYNC, DEVICES };

static char* absence;            // why there is no Python
static void* hardware[DEVICES];  // never released, as sessions outlive the registration

static Session* session_of(uintptr_t provider) { return ((Provider*)provider)->standalone; }

// Devices

static void* list_factories(const char* name, void** factories, size_t* count) {
  if (!strcasecmp(name, "MLXExecutionProvider")) return kiln_refuse("MLX needs Python. %s", absence);
  *count = 1;
  return (factories[0] = kiln_create_factory(name, false)) ? NULL : NO_MEMORY;
}

static void* create_hardware(int number) {
  void* pairs;
  kiln_api->CreateKeyValuePairs(&pairs);
  kiln_api->AddKeyValuePair(pairs, "iree.driver", number == LOCAL_TASK ? "local-task" : "local-sync");
  kiln_api->AddKeyValuePair(pairs, "iree.device_path", "");
  kiln_api->AddKeyValuePair(pairs, "iree.device_id", number ? "1" : "0");
  const OrtEpApi* api = kiln_api->GetEpApi();
  void* status = api->CreateHardwareDevice(OrtHardwareDeviceType_CPU, KILN_VENDOR_ID, (uint32_t)number, "IREE", pairs,
                                           &hardware[number]);
  kiln_api->ReleaseKeyValuePairs(pairs);
  return status;
}

static void* list_devices(void* factory, const char* name, void** devices, size_t* count) {
  const OrtEpApi* api = kiln_api->GetEpApi();
  if (*count > DEVICES) *count = DEVICES;
  for (int i = 0; i < (int)*count; i++) {
    if (!hardware[i]) TRY(create_hardware(i));
    TRY(api->CreateEpDevice(factory, hardware[i], NULL, NULL, &devices[i]));
  }
  return NULL;
}

static void* judge_code(void* device, const char* text, int* verdict) {
  JsonToken* code = json_parse(text, strlen(text));
  *verdict = !json_get(code, "version")            ? OrtCompiledModelCompatibility_EP_NOT_APPLICABLE
             : kiln_choose_target(code, NULL) >= 0 ? OrtCompiledModelCompatibility_EP_SUPPORTED_OPTIMAL
                                                   : OrtCompiledModelCompatibility_EP_SUPPORTED_PREFER_RECOMPILATION;
  free(code);
  return NULL;
}

// Sessions

static void* create_provider(uintptr_t provider, const char* name, void* device, void* options, void* logger) {
  Session* session = ((Provider*)provider)->standalone = calloc(1, sizeof(Session));
  if (!session) return NO_MEMORY;
  session->logger = logger;
  TRY(kiln_read_settings(name, options, logger, &session->settings));
  if (device == hardware[LOCAL_SYNC]) session->settings.threads = 1;
  return NULL;
}

static void* release_provider(uintptr_t provider) {
  Session* session = session_of(provider);
  if (!session) return NULL;
  kiln_close_partitions(session);
  kiln_close_archives(session);
  kiln_free_settings(&session->settings);
  free(session);
  return NULL;
}

static void* claim_contexts(Session* session, void* graph, void** nodes, void* info) {
  const OrtEpApi* api = kiln_api->GetEpApi();
  for (; *nodes; nodes++) {
    if (!kiln_is_free_context(*nodes)) continue;
    TRY(api->EpGraphSupportInfo_AddNodesToFuse(info, nodes, 1, NULL));
    TRY(kiln_add_archive(session, graph, *nodes));
  }
  return NULL;
}

static void* claim(uintptr_t provider, void* graph, KilnSupport* support, bool layout_asked) {
  Session* session = session_of(provider);
  void **nodes, *holder;
  void* status = kiln_list_nodes(graph, &nodes);
  if (!status) status = claim_contexts(session, graph, nodes, support->info);
  free(nodes);
  TRY(status);
  TRY(kiln_api->Graph_GetParentNode(graph, &holder));
  if (!holder && !session->archives && !atomic_exchange(&session->has_warned, true)) {
    kiln_warn(session->logger,
              "ortkiln leaves this model to the CPU provider: without Python it runs only what `ortkiln compile` has "
              "written. %s",
              absence);
  }
  return NULL;
}

static void* compile(uintptr_t provider, void* graph, void* fused_node, void** result) {
  void** nodes;
  void* status = kiln_list_nodes(graph, &nodes);
  if (!status) status = kiln_create_partition((Provider*)provider, nodes[0], fused_node, result);
  free(nodes);
  if (!status) return NULL;
  const char* cause = kiln_api->GetErrorMessage(status);
  cause += strncmp(cause, MESSAGE_PREFIX, strlen(MESSAGE_PREFIX)) ? 0 : strlen(MESSAGE_PREFIX);
  void* explained = kiln_refuse("cannot load the compiled model: %s", cause);
  kiln_api->ReleaseStatus(status);
  return explained;
}

static void* compute(uintptr_t node, KilnCall* call) { return kiln_answer_run(kiln_node_owner((void*)node), call); }

// What only Python does

static void* export_contexts(uintptr_t provider, void* graph, void** fused, size_t count, void** made) { return NULL; }
static void* describe_code(uintptr_t provider, const char** text) { return NULL; }
static void* finish(uintptr_t provider) { return NULL; }
static void* end_trace(uintptr_t profiler, int64_t origin, void* events) { return NULL; }

static void* report_profile(uintptr_t profiler, uintptr_t program, int64_t start, int64_t end, const int64_t* records,
                            size_t words) {
  return NULL;
}

static void* handle_signals(bool* is_deaf) {
  *is_deaf = true;
  return NULL;
}

static void* find_allocator(uintptr_t provider, void* memory_info, void** allocator) {
  *allocator = NULL;
  return NULL;
}

bool kiln_stand_alone(const char* reason) {
  char path[KILN_PATH_SIZE];
  kiln_own_path(path);
  kiln_load_library(path, false);  // Sessions call into the library even after it is unregistered.
  if (!(absence = strdup(reason))) return false;
  kiln_hooks = (KilnHooks){
      .list_factories = list_factories,
      .list_devices = list_devices,
      .create_provider = create_provider,
      .claim = claim,
      .compile = compile,
      .export_contexts = export_contexts,
      .describe_code = describe_code,
      .judge_code = judge_code,
      .finish = finish,
      .compute = compute,
      .handle_signals = handle_signals,
      .report_profile = report_profile,
      .end_trace = end_trace,
      .release_provider = release_provider,
      .find_allocator = find_allocator,
  };
  return kiln_stands_alone = true;
}
