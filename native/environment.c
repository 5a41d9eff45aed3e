#include "environment.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#ifdef _WIN32
#define HOME "USERPROFILE"
#define DEFAULT_PYTHON "python"
static const char* const FOLDERS[] = {"Scripts/", ""};  // of a venv, and of an installation
static const char* const EXTENSION = ".exe";
static const int SITE_DEPTH = 2;  // Lib/site-packages
#else
#define HOME "HOME"
#define DEFAULT_PYTHON "python3"
static const char* const FOLDERS[] = {"bin/"};
static const char* const EXTENSION = "";
static const int SITE_DEPTH = 3;  // lib/python3.11/site-packages
#endif

// Asking a child process proves that the installation works. A failure to start Python here would end the host.
#define QUESTION \
  "import sys; sys.path += filter(None, sys.argv[1:]); from ortkiln.provider.embedding import describe; describe()"
#define NO_PYTHON "none"
#define ANSWER_MARK "ortkiln-environment\n"

const char* kiln_problem(const char* format, ...) {
  static char message[3 * KILN_PATH_SIZE];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof(message), format, arguments);
  va_end(arguments);
  return message;
}

// Cuts the last name off a path, and returns that name.
static const char* go_up(char* path) {
  char* separator = strrchr(path, '/');
  if (!separator) return "";
  *separator = '\0';
  return separator + 1;
}

static void find_site(char site[KILN_PATH_SIZE]) {
  char bindings[2 * KILN_PATH_SIZE];
  kiln_own_path(site);
  go_up(site);
  snprintf(bindings, sizeof(bindings), "%s/_bindings.py", site);
  // Nothing is imported from around a stray copy of the library.
  if (strcmp(go_up(site), "ortkiln") || !kiln_path_exists(bindings)) site[0] = '\0';
}

static bool find_in_prefix(const char* prefix, const char* name, char python[KILN_PATH_SIZE]) {
  for (size_t i = 0; i < sizeof(FOLDERS) / sizeof(*FOLDERS); i++) {
    int length = snprintf(python, KILN_PATH_SIZE, "%s/%s%s%s", prefix, FOLDERS[i], name, EXTENSION);
    if (length < KILN_PATH_SIZE && kiln_path_exists(python)) return true;
  }
  return false;
}

static bool find_chosen_python(char python[KILN_PATH_SIZE]) {
  char value[KILN_PATH_SIZE], home[KILN_PATH_SIZE] = "", path[KILN_PATH_SIZE];
  kiln_read_variable("ORTKILN_PYTHON", value);
  char* start = value + strspn(value, " \t");
  for (char* end = start + strlen(start); end > start && strchr(" \t\r\n/\\", end[-1]);) *--end = '\0';
  if (!*start) return false;
  if (start[0] == '~' && (start[1] == '/' || start[1] == '\\')) {
    kiln_read_variable(HOME, home);
    start++;
  }
  snprintf(path, sizeof(path), "%s%s", home, start);
  if (!strcmp(path, NO_PYTHON) || !find_in_prefix(path, DEFAULT_PYTHON, python)) strcpy(python, path);
  return true;
}

// The interpreter that `site` belongs to. That of a user's site-packages lies elsewhere, and is left to PATH.
static void find_owning_python(const char* site, char python[KILN_PATH_SIZE]) {
  char prefix[KILN_PATH_SIZE];
  strcpy(prefix, site);
  bool is_standard = strstr(go_up(prefix), "-packages") != NULL;
  const char* folder = go_up(prefix);
  const char* name = is_standard && !strncmp(folder, "python3", strlen("python3")) ? folder : DEFAULT_PYTHON;
  for (int depth = 2; depth < SITE_DEPTH; depth++) go_up(prefix);
  if (!is_standard || !find_in_prefix(prefix, name, python)) strcpy(python, name);
}

static bool parse_answer(KilnEnvironment* environment) {
  char* line = strstr(environment->answer, ANSWER_MARK);
  if (!line) return false;
  line += strlen(ANSWER_MARK);
  const char** fields[] = {&environment->version, &environment->executable, &environment->libpython};
  for (size_t i = 0; i < sizeof(fields) / sizeof(*fields); i++) {
    *fields[i] = line;
    line = strchr(line, '\n');
    if (!line) return false;
    *line++ = '\0';
  }
  return true;
}

const char* kiln_find_environment(KilnEnvironment* environment) {
  char python[KILN_PATH_SIZE];
  find_site(environment->site);
  bool is_chosen = find_chosen_python(python);
  environment->is_required = is_chosen && strcmp(python, NO_PYTHON);
  if (is_chosen && !environment->is_required) return "ORTKILN_PYTHON is " NO_PYTHON;
  if (!is_chosen) find_owning_python(environment->site, python);
  // -P keeps the working folder off the search path.
  const char* command[] = {python, "-P", "-c", QUESTION, environment->site, NULL};
  kiln_capture(command, environment->answer, sizeof(environment->answer));
  if (parse_answer(environment)) return NULL;
  return kiln_problem(
      "ortkiln cannot start the Python at '%s'. Set ORTKILN_PYTHON to an interpreter, 3.11 or later, "
      "that has ortkiln installed. The attempt gave:\n%s",
      python, environment->answer);
}
