// What the executor needs of the operating system and of the processor.

#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

size_t kiln_page_size(void);

// Zeros that can be read and written. NULL without memory.
char* kiln_map_pages(size_t size);
void kiln_unmap_pages(char* pages, size_t size);
void kiln_prefer_huge_pages(char* pages, size_t size);

// Takes the whole pages within part of a mapped file out of resident memory. A later read brings them back.
void kiln_release_pages(const char* start, size_t size);

// Makes pages read-only, and perhaps executable.
bool kiln_seal_pages(char* pages, size_t size, bool executable);

// Nanoseconds of a clock that never goes back.
int64_t kiln_now(void);

// For a loop that waits: the first spares the core's other thread, and the second offers the core to another.
void kiln_pause(void);
void kiln_yield(void);
