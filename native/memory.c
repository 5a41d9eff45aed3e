// ONNX Runtime's allocator and data-transfer interfaces, for ortkiln.provider.memory. Their tables are never freed,
// because tensors can outlive their session, the registration and the interpreter.

#include <stdlib.h>

#include "common.h"

typedef struct {
  OrtAllocator base;
  void* memory_info;
} Allocator;

static void* allocate(void* self, size_t size) {
  uintptr_t address = 0;
  if (size) NOTIFY_HOOK(allocate, (uintptr_t)self, size, &address);
  return (void*)address;
}

static void release(void* self, void* address) {
  if (address) NOTIFY_HOOK(release, (uintptr_t)address);
}

static void* get_memory_info(void* self) { return ((Allocator*)self)->memory_info; }

void* kiln_create_allocator(void* memory_info) {
  Allocator* allocator = malloc(sizeof(Allocator));
  if (!allocator) return NULL;
  allocator->base = (OrtAllocator){
      .version = ORT_API_VERSION,
      .Alloc = allocate,
      .Free = release,
      .Info = get_memory_info,
      .Reserve = allocate,
  };
  allocator->memory_info = memory_info;
  return allocator;
}

void* kiln_create_shared_allocator(void* factory, void* memory_info, void* options, void** allocator) {
  RETURN_HOOK(find_allocator, 0, memory_info, allocator);
}

void* kiln_create_session_allocator(void* provider, void* memory_info, void** allocator) {
  RETURN_HOOK(find_allocator, (uintptr_t)provider, memory_info, allocator);
}

void kiln_release_allocator(void* factory, void* allocator) {}

// Transfers

typedef struct {
  OrtDataTransferImpl base;
  bool of_session;
} Transfer;

static bool is_ours(void* device) {
  const OrtEpApi* api = kiln_api->GetEpApi();
  return api->MemoryDevice_GetDeviceType(device) == OrtMemoryInfoDeviceType_GPU &&
         api->MemoryDevice_GetVendorId(device) == KILN_VENDOR_ID;
}

static bool is_host(void* device) {
  const OrtEpApi* api = kiln_api->GetEpApi();
  return api->MemoryDevice_GetDeviceType(device) == OrtMemoryInfoDeviceType_CPU ||
         api->MemoryDevice_GetMemoryType(device) == OrtDeviceMemoryType_HOST_ACCESSIBLE;
}

static bool can_copy(void* self, void* source, void* target) {
  return is_ours(source) ? is_ours(target) || is_host(target) : is_host(source) && is_ours(target);
}

static void* copy_tensor(const Transfer* transfer, void* source, void* target) {
  KilnTensor from, to;
  TRY(kiln_describe(source, &from));
  TRY(kiln_describe(target, &to));
  if (from.size != to.size) return kiln_fail("ortkiln: the two tensors of a copy differ in size");
  if (!from.size) return NULL;
  RETURN_HOOK(copy, (uintptr_t)from.data, (uintptr_t)to.data, from.size, transfer->of_session);
}

static void* copy_tensors(void* self, void** sources, void** targets, void** streams, size_t count) {
  for (size_t i = 0; i < count; i++) TRY(copy_tensor(self, sources[i], targets[i]));
  return NULL;
}

static void release_transfer(void* self) {}

#define TRANSFER_SLOTS \
  {.ort_version_supported = ORT_API_VERSION, .Release = release_transfer, \
   .CanCopy = can_copy, .CopyTensors = copy_tensors}

void* kiln_data_transfer(bool of_session) {
  static Transfer transfers[] = {{TRANSFER_SLOTS, false}, {TRANSFER_SLOTS, true}};
  return &transfers[of_session];
}
