// The two files that a session may read, under the rules of artifacts/side_files.py and artifacts/signing.py.

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "standalone.h"

#ifdef __APPLE__
#define STATE_FOLDER "/Library/Application Support"
#else
#define STATE_FOLDER "/.local/state"
#endif

// False if it is too long.
static bool join(char path[PATH_MAX], const char* first, const char* second, const char* third) {
  return snprintf(path, PATH_MAX, "%s%s%s", first, second, third) < PATH_MAX;
}

// Does not wait for the writer of a pipe. Returns -1 unless it is a plain file.
static int open_plain(const char* path, struct stat* status) {
  int file = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
  if (file < 0 || (!fstat(file, status) && S_ISREG(status->st_mode))) return file;
  close(file);
  errno = EINVAL;
  return -1;
}

// Side files

static bool leaves_folder(const char* name) {
  if (*name == '/' || *name == '\\') return true;
  for (size_t length; *name; name += length + (name[length] != '\0')) {
    length = strcspn(name, "/\\");
    if (length == 2 && !memcmp(name, "..", 2)) return true;
  }
  return false;
}

// The real path of a file's folder. That of the root is empty.
static bool find_folder(const char* file, char folder[PATH_MAX]) {
  char parent[PATH_MAX];
  if (!join(parent, *file == '/' ? "" : "./", file, "")) return false;
  strrchr(parent, '/')[1] = '\0';
  if (!realpath(parent, folder)) return false;
  if (!folder[1]) folder[0] = '\0';
  return true;
}

static bool is_inside(const char* path, const char* folder) {
  return !strncmp(path, folder, strlen(folder)) && path[strlen(folder)] == '/';
}

// A model that is a link has two folders: a Hugging Face cache links it and its side file into one store.
void* kiln_map_side_file(const char* model, const char* name, Opened* opened) {
  char folder[PATH_MAX], real_folder[PATH_MAX], path[PATH_MAX], real[PATH_MAX];
  if (leaves_folder(name)) return kiln_refuse("its side file '%s' lies outside the model's folder", name);
  if (!find_folder(model, folder) || !find_folder(realpath(model, real) ? real : model, real_folder))
    return kiln_refuse("the folder of '%s' is missing", model);
  bool exists = join(path, folder, "/", name) && realpath(path, real);
  if (!exists && !(join(path, real_folder, "/", name) && realpath(path, real)))
    return kiln_refuse("its side file '%s' is missing from %s/", name, folder);
  if (!is_inside(real, folder) && !is_inside(real, real_folder))
    return kiln_refuse("its side file '%s' is a link that leads outside the model's folder", name);

  struct stat status;
  int file = open_plain(real, &status);
  void* pages = file < 0         ? MAP_FAILED
                : status.st_size ? mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_SHARED, file, 0)
                                 : NULL;
  int error = errno;
  if (file >= 0) close(file);
  if (pages == MAP_FAILED) return kiln_refuse("its side file '%s' cannot be read: %s", name, strerror(error));
  opened->pages = pages;
  opened->size = (size_t)status.st_size;
  return NULL;
}

// The key

static bool find_in_home(char path[PATH_MAX], const char* folder, const char* name) {
  char room[4 * PATH_MAX];
  struct passwd entry, *user = NULL;
  const char* home = getenv("HOME");
  if (!home) getpwuid_r(getuid(), &entry, room, sizeof room, &user);
  if (user) home = user->pw_dir;
  // With a relative path, whatever was unpacked in the working folder could supply a key.
  return home && *home == '/' && join(path, home, folder, name);
}

static bool find_key(char path[PATH_MAX]) {
  char *chosen = kiln_clean(getenv("ORTKILN_KEY_FILE")), *state = kiln_clean(getenv("XDG_STATE_HOME"));
  bool is_found;
  if (chosen) {
    is_found = strncmp(chosen, "~/", 2) ? join(path, chosen, "", "") : find_in_home(path, chosen + 1, "");
  } else if (state && *state == '/') {
    is_found = join(path, state, "/ortkiln/signing.key", "");
  } else {
    is_found = find_in_home(path, STATE_FOLDER, "/ortkiln/signing.key");
  }
  free(chosen);
  free(state);
  return is_found;
}

bool kiln_read_key(uint8_t key[KILN_KEY_BYTES]) {
  char path[PATH_MAX];
  struct stat status;
  int file = find_key(path) ? open_plain(path, &status) : -1;
  if (file < 0) return false;
  bool is_private = status.st_uid == geteuid() && !(status.st_mode & (S_IRWXG | S_IRWXO));
  bool is_key = is_private && status.st_size == KILN_KEY_BYTES && read(file, key, KILN_KEY_BYTES) == KILN_KEY_BYTES;
  close(file);
  return is_key;
}
