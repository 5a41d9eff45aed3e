// The session's entries that matter without a compiler. provider/settings.py and options.py read them for Python.

#define _GNU_SOURCE
#include <ctype.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "standalone.h"

#define MOST_THREADS 256
#define BYTE_ORDER_MARK "\xEF\xBB\xBF"

char* kiln_clean(const char* text) {
  if (!text) return NULL;
  if (!strncmp(text, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK))) text += strlen(BYTE_ORDER_MARK);
  const char* end = text + strlen(text);
  for (int round = 0; round < 2; round++) {
    while (text < end && isspace((unsigned char)*text)) text++;
    while (text < end && isspace((unsigned char)end[-1])) end--;
    if (!round && end - text > 1 && *text == end[-1] && strchr("\"'", *text)) text++, end--;
  }
  return text < end ? strndup(text, (size_t)(end - text)) : NULL;
}

static size_t usable_cores(void) {
  size_t cores = (size_t)sysconf(_SC_NPROCESSORS_ONLN), quota = kiln_cpu_quota("/proc/self/cgroup", "/sys/fs/cgroup");
#ifdef __linux__
  cpu_set_t mask;
  if (!sched_getaffinity(0, sizeof mask, &mask)) cores = (size_t)CPU_COUNT(&mask);
#endif
  return quota && quota < cores ? quota : cores;
}

static bool is_one_of(const char* word, const char* const* words) {
  while (*words && strcasecmp(word, *words)) words++;
  return *words;
}

static void* parse_trust(const char* subject, const char* word, Settings* settings) {
  if (!word || !strcasecmp(word, "own")) {
    settings->trust = TRUST_OWN;
  } else if (is_one_of(word, (const char*[]){"1", "true", "on", "yes", NULL})) {
    settings->trust = TRUST_ANYBODY;
  } else if (is_one_of(word, (const char*[]){"0", "false", "off", "no", NULL})) {
    settings->trust = TRUST_NOBODY;
  } else {
    return kiln_refuse("%s is '%s'; it must be own (only code that this user compiled), 1 (any code) or 0 (none)",
                       subject, word);
  }
  return NULL;
}

static void* parse_threads(const char* text, Settings* settings) {
  char* end = NULL;
  long count = text ? strtol(text, &end, 10) : -1;
  settings->threads = (size_t)count;
  if (count >= 0 && count <= MOST_THREADS && !*end) return NULL;
  return kiln_refuse("option 'threads' is '%s'; it must be a whole number from 1 to %d, or 0 for the default",
                     text ? text : "", MOST_THREADS);
}

// In lower case, with this for both dashes and underscores.
static char* respell(char* text, char dash) {
  for (char* at = text; at && *at; at++) *at = *at == '-' || *at == '_' ? dash : (char)tolower((unsigned char)*at);
  return text;
}

static void* read_option(const char* key, const char* given, void* logger, Settings* settings) {
  char *name = respell(kiln_clean(key), '_'), *value = kiln_clean(given);
  void* status = NULL;
  if (name && !strcmp(name, "threads")) {
    status = parse_threads(value, settings);
  } else if (name && !strcmp(name, "load_compiled")) {
    status = parse_trust("option 'load_compiled'", value ? value : "", settings);
  } else if (name && !strcmp(name, "target_cpu")) {
    free(settings->targets);
    bool allows_all = !respell(value, '-') || strstr(value, "host") || strstr(value, "fleet");
    settings->targets = allows_all ? NULL : strdup(value);
  } else {
    kiln_warn(logger, "ortkiln ignores the option '%s', since it runs without Python", key);
  }
  free(name);
  free(value);
  return status;
}

typedef struct {
  const char **keys, **values;
  size_t count;
} Entries;

static const char* find_entry(Entries entries, const char* key) {
  for (size_t i = 0; i < entries.count; i++) {
    if (!strcmp(entries.keys[i], key)) return entries.values[i];
  }
  return "";
}

static void* read_options(Entries entries, const char* provider_name, void* logger, Settings* settings) {
  size_t length = strlen(provider_name);
  for (size_t i = 0; i < entries.count; i++) {
    const char* key = entries.keys[i];
    if (strncasecmp(key, "ep.", 3) || strncasecmp(key += 3, provider_name, length) || key[length] != '.') continue;
    TRY(read_option(key + length + 1, entries.values[i], logger, settings));
  }
  return NULL;
}

static size_t default_threads(Entries entries) {
  long count = atol(find_entry(entries, "session.intra_op_num_threads"));
  const char* affinities = find_entry(entries, "session.intra_op_thread_affinities");
  if (count <= 0 && *affinities) {  // One for each worker, and the caller.
    for (count = 2; *affinities; affinities++) count += *affinities == ';';
  }
  size_t threads = count > 0 ? (size_t)count : usable_cores();
  return threads < MOST_THREADS ? threads : MOST_THREADS;
}

static void* read_entries(Entries entries, const char* provider_name, void* logger, Settings* settings) {
  if (!strcmp(find_entry(entries, "ep.context_enable"), "1"))
    return kiln_refuse("writing a compiled model needs Python");
  TRY(read_options(entries, "iree", logger, settings));
  if (strcasecmp(provider_name, "iree")) TRY(read_options(entries, provider_name, logger, settings));
  if (!settings->threads) settings->threads = default_threads(entries);
  settings->allows_fallback = strcmp(find_entry(entries, "session.disable_cpu_ep_fallback"), "1");
  settings->flushes_subnormals = !strcmp(find_entry(entries, "session.set_denormal_as_zero"), "1");
  const char* path = find_entry(entries, "ep.context_file_path");
  const char* folder = find_entry(entries, "session.model_external_initializers_file_folder_path");
  settings->named_path = *path ? strdup(path) : NULL;
  settings->weights_folder = *folder ? strdup(folder) : NULL;
  return NULL;
}

void* kiln_read_settings(const char* provider_name, void* session_options, void* logger, Settings* settings) {
  char* trust = kiln_clean(getenv("ORTKILN_LOAD_COMPILED"));
  void *status = parse_trust("ORTKILN_LOAD_COMPILED", trust, settings), *pairs;
  free(trust);
  TRY(status);
  TRY(kiln_api->GetSessionOptionsConfigEntries(session_options, &pairs));
  Entries entries;
  kiln_api->GetKeyValuePairs(pairs, &entries.keys, &entries.values, &entries.count);
  status = read_entries(entries, provider_name, logger, settings);
  kiln_api->ReleaseKeyValuePairs(pairs);
  return status;
}

void kiln_free_settings(Settings* settings) {
  free(settings->targets);
  free(settings->named_path);
  free(settings->weights_folder);
}
