// Runs a model with one float input on ortkiln, through ONNX Runtime's C API. See docs/guides/embedding.md.

#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef _WIN32
#define main wmain  // ONNX Runtime's paths are wide there.
#endif

#define MAX_RANK 16
#define SHOWN_VALUES 8

static const OrtApi* ort;

static void stop(const char* message) {
  fprintf(stderr, "%s\n", message);
  exit(1);
}

static void check(OrtStatus* status) {
  if (status) stop(ort->GetErrorMessage(status));
}

// The first of ortkiln's devices is the CPU, with all its cores.
static const OrtEpDevice* find_device(const OrtEnv* env) {
  const OrtEpDevice* const* devices;
  size_t count;
  check(ort->GetEpDevices(env, &devices, &count));
  for (size_t i = 0; i < count; i++) {
    if (!strcmp(ort->EpDevice_EpName(devices[i]), "IREE")) return devices[i];
  }
  return NULL;
}

static OrtSession* open_session(OrtEnv* env, const ORTCHAR_T* model) {
  OrtSessionOptions* options;
  check(ort->CreateSessionOptions(&options));
  const OrtEpDevice* device = find_device(env);
  const char *keys[] = {"threads"}, *values[] = {"2"};
  check(ort->SessionOptionsAppendExecutionProvider_V2(options, env, &device, 1, keys, values, 1));
  // Without this, nodes that ortkiln declines run on the CPU provider.
  check(ort->AddSessionConfigEntry(options, "session.disable_cpu_ep_fallback", "1"));
  OrtSession* session;
  check(ort->CreateSession(env, model, options, &session));
  ort->ReleaseSessionOptions(options);
  return session;
}

static size_t count_elements(const OrtValue* tensor) {
  size_t size;
  check(ort->GetTensorSizeInBytes(tensor, &size));
  return size / sizeof(float);
}

// The numbers 0, 1, 2... in the shape of the first input, with 1 for each dynamic size.
static OrtValue* make_input(const OrtSession* session, OrtAllocator* allocator) {
  OrtTypeInfo* type;
  const OrtTensorTypeAndShapeInfo* info;
  int64_t shape[MAX_RANK];
  size_t rank;
  check(ort->SessionGetInputTypeInfo(session, 0, &type));
  check(ort->CastTypeInfoToTensorInfo(type, &info));
  if (!info) stop("the input is not a tensor");
  check(ort->GetDimensionsCount(info, &rank));
  if (rank > MAX_RANK) stop("the input has too many axes");
  check(ort->GetDimensions(info, shape, rank));
  ort->ReleaseTypeInfo(type);
  for (size_t axis = 0; axis < rank; axis++) shape[axis] = shape[axis] < 0 ? 1 : shape[axis];

  OrtValue* input;
  float* data;
  check(ort->CreateTensorAsOrtValue(allocator, shape, rank, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &input));
  check(ort->GetTensorMutableData(input, (void**)&data));
  for (size_t i = 0, count = count_elements(input); i < count; i++) data[i] = (float)i;
  return input;
}

static void run(OrtSession* session) {
  OrtAllocator* allocator;
  char *input_name, *output_name;
  check(ort->GetAllocatorWithDefaultOptions(&allocator));
  check(ort->SessionGetInputName(session, 0, allocator, &input_name));
  check(ort->SessionGetOutputName(session, 0, allocator, &output_name));
  OrtValue *input = make_input(session, allocator), *output = NULL;
  check(ort->Run(session, NULL, (const char**)&input_name, (const OrtValue**)&input, 1, (const char**)&output_name, 1,
                 &output));

  float* data;
  check(ort->GetTensorMutableData(output, (void**)&data));
  printf("%s:", output_name);
  for (size_t i = 0; i < count_elements(output) && i < SHOWN_VALUES; i++) printf(" %g", data[i]);
  printf("\n");

  ort->ReleaseValue(input);
  ort->ReleaseValue(output);
  check(ort->AllocatorFree(allocator, input_name));
  check(ort->AllocatorFree(allocator, output_name));
}

int main(int argc, ORTCHAR_T** argv) {
  if (argc != 3) stop("usage: run_model ORTKILN_LIBRARY MODEL");
  ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
  if (!ort) stop("ONNX Runtime's library is older than its headers");

  OrtEnv* env;
  check(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "run_model", &env));
  check(ort->RegisterExecutionProviderLibrary(env, "IREE", argv[1]));
  OrtSession* session = open_session(env, argv[2]);
  run(session);
  ort->ReleaseSession(session);
  ort->ReleaseEnv(env);
  return 0;
}
