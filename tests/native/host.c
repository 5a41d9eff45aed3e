// A demanding host: `host LIBRARY MODEL [KEY VALUE]...`, where the model adds the vectors x and y, and the pairs are
// session entries. It stops with a message unless every answer is right and its signals and locale stay its own.

#define _GNU_SOURCE
#include <locale.h>
#include <onnxruntime_c_api.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ENVIRONMENTS = 3, THREADS = 4, LONGEST = 40 };

static const OrtApi* ort;
static char** arguments;
static OrtEnv* env;

static void require(int condition, const char* message) {
  if (condition) return;
  fprintf(stderr, "%s\n", message);
  exit(1);
}

static void check(OrtStatus* status) {
  if (status) require(0, ort->GetErrorMessage(status));
}

static OrtSession* open_session(void) {
  const OrtEpDevice* const* devices;
  size_t count;
  check(ort->GetEpDevices(env, &devices, &count));
  while (count && strcmp(ort->EpDevice_EpName(*devices), "IREE")) devices++, count--;
  require(count, "the provider has no device");

  OrtSessionOptions* options;
  OrtSession* session;
  check(ort->CreateSessionOptions(&options));
  check(ort->SessionOptionsAppendExecutionProvider_V2(options, env, devices, 1, NULL, NULL, 0));
  for (char** pair = arguments + 3; *pair; pair += 2) check(ort->AddSessionConfigEntry(options, pair[0], pair[1]));
  check(ort->CreateSession(env, arguments[2], options, &session));
  ort->ReleaseSessionOptions(options);
  return session;
}

static OrtValue* count_from_one(int64_t length) {
  OrtAllocator* allocator;
  OrtValue* vector;
  float* data;
  check(ort->GetAllocatorWithDefaultOptions(&allocator));
  check(ort->CreateTensorAsOrtValue(allocator, &length, 1, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &vector));
  check(ort->GetTensorMutableData(vector, (void**)&data));
  for (int i = 0; i < length; i++) data[i] = i + 1;
  return vector;
}

static void add(OrtSession* session, int x_length, int y_length) {
  const char *input_names[] = {"x", "y"}, *output_name = "sum";
  OrtValue *inputs[] = {count_from_one(x_length), count_from_one(y_length)}, *output = NULL;
  float* sum;
  check(ort->Run(session, NULL, input_names, (const OrtValue**)inputs, 2, &output_name, 1, &output));
  check(ort->GetTensorMutableData(output, (void**)&sum));
  for (int i = 0; i < x_length; i++) require(sum[i] == i + 1 + i % y_length + 1, "a sum is wrong");
  ort->ReleaseValue(inputs[0]);
  ort->ReleaseValue(inputs[1]);
  ort->ReleaseValue(output);
}

static void* work(void* shared_session) {
  OrtSession* own_session = open_session();
  for (int length = 2; length < LONGEST; length++) {
    add(shared_session, length, length);
    add(own_session, length, length);
  }
  add(shared_session, LONGEST, 1);  // Broadcasting breaks what the first program assumed.
  ort->ReleaseSession(own_session);
  return NULL;
}

static void* register_library(void* unused) {
  check(ort->RegisterExecutionProviderLibrary(env, "IREE", arguments[1]));
  return NULL;
}

static void use_new_environment(int unregisters) {
  pthread_t threads[THREADS];
  check(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "host", &env));
  // So the thread that started Python has ended before any session exists.
  pthread_create(threads, NULL, register_library, NULL);
  pthread_join(threads[0], NULL);

  OrtSession* session = open_session();
  for (int i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, work, session);
  for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
  if (unregisters) check(ort->UnregisterExecutionProviderLibrary(env, "IREE"));
  add(session, 2, 2);
  ort->ReleaseSession(session);
  ort->ReleaseEnv(env);
}

static sighandler_t handler_of(int number) {
  struct sigaction action;
  sigaction(number, NULL, &action);
  return action.sa_handler;
}

static void ignore(int number) {}

int main(int argc, char** argv) {
  arguments = argv;
  ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
  signal(SIGINT, SIG_DFL);  // which Python would replace
  signal(SIGPIPE, SIG_DFL);
  signal(SIGTERM, ignore);
  sighandler_t handlers[SIGSYS + 1];
  for (int number = 1; number <= SIGSYS; number++) handlers[number] = handler_of(number);

  for (int round = 0; round < ENVIRONMENTS; round++) use_new_environment(round % 2);

  for (int number = 1; number <= SIGSYS; number++) require(handler_of(number) == handlers[number], strsignal(number));
  require(!strcmp(setlocale(LC_ALL, NULL), "C"), "the locale has changed");
  puts("ok");
  return 0;
}
