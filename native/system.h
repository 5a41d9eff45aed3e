// What the shim needs of the operating system. Text is UTF-8 on Windows, and the file system's own bytes elsewhere.

#pragma once
#include <stdbool.h>
#include <stddef.h>

#define KILN_PATH_SIZE 4096

// Loads a library for good. Later ones can link against it if it is `shared`. Returns NULL if it cannot be loaded.
void* kiln_load_library(const char* path, bool shared);

// Why the latest kiln_load_library failed. Call it at once.
const char* kiln_system_error(void);

// Looks in the whole process if `library` is NULL.
void* kiln_find_symbol(void* library, const char* name);

// The absolute path of this library, with `/` between folders. Empty if it is unknown.
void kiln_own_path(char path[KILN_PATH_SIZE]);

bool kiln_path_exists(const char* path);

// Empty if the variable is not set.
void kiln_read_variable(const char* name, char value[KILN_PATH_SIZE]);

// Runs a command, searching PATH for it, and keeps the end of what it prints or of why it could not be started.
void kiln_capture(const char* const* command, char* output, size_t size);
