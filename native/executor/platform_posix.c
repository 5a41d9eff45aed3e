#define _GNU_SOURCE
#include <sched.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "platform.h"

size_t kiln_page_size(void) { return (size_t)sysconf(_SC_PAGESIZE); }

char* kiln_map_pages(size_t size) {
  void* pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return pages == MAP_FAILED ? NULL : pages;
}

void kiln_unmap_pages(char* pages, size_t size) { munmap(pages, size); }

void kiln_prefer_huge_pages(char* pages, size_t size) {
#ifdef MADV_HUGEPAGE
  madvise(pages, size, MADV_HUGEPAGE);
#endif
}

void kiln_release_pages(const char* start, size_t size) {
  size_t page = kiln_page_size(), skipped = (0 - (uintptr_t)start) % page;
  if (size > skipped) madvise((char*)start + skipped, (size - skipped) / page * page, MADV_DONTNEED);
}

bool kiln_seal_pages(char* pages, size_t size, bool executable) {
  if (executable) __builtin___clear_cache(pages, pages + size);
  return mprotect(pages, size, PROT_READ | (executable ? PROT_EXEC : 0)) == 0;
}

int64_t kiln_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

void kiln_pause(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("isb");
#endif
}

void kiln_yield(void) { sched_yield(); }
