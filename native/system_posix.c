#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "system.h"

extern char** environ;

void* kiln_load_library(const char* path, bool shared) {
  return dlopen(path, RTLD_NOW | (shared ? RTLD_GLOBAL : RTLD_LOCAL));
}

const char* kiln_system_error(void) { return dlerror(); }

void* kiln_find_symbol(void* library, const char* name) { return dlsym(library ? library : RTLD_DEFAULT, name); }

void kiln_own_path(char path[KILN_PATH_SIZE]) {
  static const char landmark = 0;
  Dl_info library;
  if (!dladdr(&landmark, &library) || !realpath(library.dli_fname, path)) path[0] = '\0';
}

bool kiln_path_exists(const char* path) { return access(path, F_OK) == 0; }

void kiln_read_variable(const char* name, char value[KILN_PATH_SIZE]) {
  const char* text = getenv(name);
  snprintf(value, KILN_PATH_SIZE, "%s", text ? text : "");
}

static int spawn(const char* const* command, int output, pid_t* child) {
  posix_spawn_file_actions_t actions;
  int error = posix_spawn_file_actions_init(&actions);
  if (error) return error;
  posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output, STDERR_FILENO);
  error = posix_spawnp(child, command[0], &actions, NULL, (char* const*)command, environ);
  posix_spawn_file_actions_destroy(&actions);
  return error;
}

static void read_to_end(int input, char* output, size_t size) {
  size_t length = 0;
  for (;;) {
    ssize_t count = read(input, output + length, size - 1 - length);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) break;
    length += (size_t)count;
    if (length == size - 1) memmove(output, output + size / 2, length -= size / 2);
  }
  output[length] = '\0';
}

void kiln_capture(const char* const* command, char* output, size_t size) {
  int ends[2];
  if (pipe(ends)) {
    snprintf(output, size, "%s", strerror(errno));
    return;
  }
  for (int i = 0; i < 2; i++) fcntl(ends[i], F_SETFD, FD_CLOEXEC);
  pid_t child;
  int error = spawn(command, ends[1], &child);
  close(ends[1]);
  if (error) {
    snprintf(output, size, "%s", strerror(error));
  } else {
    read_to_end(ends[0], output, size);
    while (waitpid(child, NULL, 0) < 0 && errno == EINTR) continue;
  }
  close(ends[0]);
}
