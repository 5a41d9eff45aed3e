#define WIN32_LEAN_AND_MEAN
#include <windows.h>

#include "platform.h"

size_t kiln_page_size(void) {
  SYSTEM_INFO system;
  GetSystemInfo(&system);
  return system.dwPageSize;
}

char* kiln_map_pages(size_t size) { return VirtualAlloc(NULL, size, MEM_COMMIT | MEM_RESERVE, PAGE_READWRITE); }

void kiln_unmap_pages(char* pages, size_t size) { VirtualFree(pages, 0, MEM_RELEASE); }

void kiln_prefer_huge_pages(char* pages, size_t size) {}

void kiln_release_pages(const char* start, size_t size) {}

bool kiln_seal_pages(char* pages, size_t size, bool executable) {
  DWORD before;
  return VirtualProtect(pages, size, executable ? PAGE_EXECUTE_READ : PAGE_READONLY, &before) &&
         FlushInstructionCache(GetCurrentProcess(), pages, size);
}

int64_t kiln_now(void) {
  LARGE_INTEGER ticks, rate;
  QueryPerformanceCounter(&ticks);
  QueryPerformanceFrequency(&rate);
  return (int64_t)(ticks.QuadPart * (1e9 / rate.QuadPart));
}

void kiln_pause(void) { YieldProcessor(); }

void kiln_yield(void) { SwitchToThread(); }
