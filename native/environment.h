// Finds the Python installation to start in a host that runs none.

#pragma once
#include "system.h"

typedef struct {
  char site[KILN_PATH_SIZE];  // the folder that holds this library's package, or empty if it lies in none
  char answer[2 * KILN_PATH_SIZE];  // holds the next three
  const char* version;              // such as "3.11."
  const char* executable;
  const char* libpython;
  bool is_required;  // whether the user has named one
} KilnEnvironment;

// Returns NULL, or a message that says why there is none.
const char* kiln_find_environment(KilnEnvironment* environment);

// Formats a message, which lasts until the next one.
const char* kiln_problem(const char* format, ...);
