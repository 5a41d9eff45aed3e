// Runs a model on ortkiln through ONNX Runtime's C API, and prints the start of its first output.
// Each input is one row of floats or int64s, such as 101,7592,102. See docs/guides/embedding.md.

#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef _WIN32
#define main wmain  // ONNX Runtime's paths are wide there.
#define strtod wcstod
#endif

#define MAX_INPUTS 16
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

// The numbers lie along the last axis. Any other has the size 1.
static OrtValue* make_input(const OrtSession* session, size_t position, OrtAllocator* allocator, ORTCHAR_T* text) {
  OrtTypeInfo* info;
  const OrtTensorTypeAndShapeInfo* tensor;
  ONNXTensorElementDataType type;
  size_t rank, count = 1;
  check(ort->SessionGetInputTypeInfo(session, position, &info));
  check(ort->CastTypeInfoToTensorInfo(info, &tensor));
  if (!tensor) stop("an input is not a tensor");
  check(ort->GetTensorElementType(tensor, &type));
  check(ort->GetDimensionsCount(tensor, &rank));
  ort->ReleaseTypeInfo(info);
  int is_float = type == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
  if (!is_float && type != ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64) stop("an input is neither float nor int64");
  if (rank < 1 || rank > MAX_RANK) stop("an input has too few or too many axes");

  int64_t shape[MAX_RANK];
  for (const ORTCHAR_T* at = text; *at; at++) count += *at == ',';
  for (size_t axis = 0; axis < rank; axis++) shape[axis] = axis + 1 < rank ? 1 : (int64_t)count;
  OrtValue* input;
  void* data;
  check(ort->CreateTensorAsOrtValue(allocator, shape, rank, type, &input));
  check(ort->GetTensorMutableData(input, &data));
  for (size_t i = 0; i < count; i++) {
    ORTCHAR_T* end;
    double number = strtod(text, &end);
    if (end == text || *end != (i + 1 < count ? ',' : '\0')) stop("an input is not a list of numbers");
    if (is_float) ((float*)data)[i] = (float)number;
    if (!is_float) ((int64_t*)data)[i] = (int64_t)number;
    text = end + 1;
  }
  return input;
}

static void print_start(const char* name, OrtValue* output) {
  float* data;
  size_t size;
  check(ort->GetTensorMutableData(output, (void**)&data));
  check(ort->GetTensorSizeInBytes(output, &size));
  printf("%s:", name);
  for (size_t i = 0; i < size / sizeof(float) && i < SHOWN_VALUES; i++) printf(" %g", data[i]);
  printf("\n");
}

static void run(OrtSession* session, ORTCHAR_T** rows, size_t count) {
  OrtAllocator* allocator;
  char *names[MAX_INPUTS], *output_name;
  OrtValue *inputs[MAX_INPUTS], *output = NULL;
  size_t wanted;
  check(ort->SessionGetInputCount(session, &wanted));
  if (count != wanted || count > MAX_INPUTS) stop("give one row for each of the model's inputs");
  check(ort->GetAllocatorWithDefaultOptions(&allocator));
  for (size_t i = 0; i < count; i++) {
    check(ort->SessionGetInputName(session, i, allocator, &names[i]));
    inputs[i] = make_input(session, i, allocator, rows[i]);
  }
  check(ort->SessionGetOutputName(session, 0, allocator, &output_name));
  check(ort->Run(session, NULL, (const char**)names, (const OrtValue**)inputs, count, (const char**)&output_name, 1,
                 &output));
  print_start(output_name, output);

  for (size_t i = 0; i < count; i++) {
    ort->ReleaseValue(inputs[i]);
    check(ort->AllocatorFree(allocator, names[i]));
  }
  ort->ReleaseValue(output);
  check(ort->AllocatorFree(allocator, output_name));
}

int main(int argc, ORTCHAR_T** argv) {
  if (argc < 3) stop("usage: run_model ORTKILN_LIBRARY MODEL ROW...");
  ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
  if (!ort) stop("ONNX Runtime's library is older than its headers");

  OrtEnv* env;
  check(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "run_model", &env));
  check(ort->RegisterExecutionProviderLibrary(env, "IREE", argv[1]));
  OrtSession* session = open_session(env, argv[2]);
  run(session, argv + 3, (size_t)argc - 3);
  ort->ReleaseSession(session);
  ort->ReleaseEnv(env);
  return 0;
}
