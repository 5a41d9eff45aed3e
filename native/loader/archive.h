// What the readers of an open archive share.

#pragma once
#include "json.h"
#include "loader.h"

#define BUFFER_ALIGNMENT 64
#define CHECKSUM_OFFSET 24

static inline size_t kiln_aligned(size_t size) { return size + (0 - size) % BUFFER_ALIGNMENT; }

// A key of the index's `content`.
Json kiln_content(const KilnArchive* archive, const char* key);
// The buffer at this position, or NULL.
const KilnBytes* kiln_buffer(const KilnArchive* archive, Json position);
// Takes a mapped archive out of the process's resident memory. A later read brings its pages back.
void kiln_release_archive_pages(const KilnArchive* archive);

// The position of the first of the code's `targets` that the executor can run here, or -1. If `allowed` is not NULL, it
// lists the names that count, with commas or spaces between them.
int64_t kiln_choose_target(Json code, const char* allowed);
// What is stored of a partition for the target at this position.
Json kiln_partition_code(const KilnArchive* archive, size_t target, const char* name);
