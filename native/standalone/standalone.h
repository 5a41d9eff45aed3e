// The provider of a host that has no Python. It takes the place of ortkiln.provider, and only loads compiled models.
// Functions that return void* return an OrtStatus.

#pragma once
#include "../common.h"
#include "../loader/archive.h"

typedef struct {
  size_t threads;
  enum { TRUST_OWN, TRUST_ANYBODY, TRUST_NOBODY } trust;
  bool allows_fallback, flushes_subnormals;
  char *targets, *named_path, *weights_folder;  // or NULL
} Settings;

// An archive that EPContext nodes name.
typedef struct Opened {
  struct Opened* next;
  char* notes;
  void* status;  // why it cannot be used
  char *pages, *signed_copy;
  size_t size;
  KilnArchive archive;
  int64_t target;  // or -1 if no code fits
} Opened;

typedef struct Partition {
  struct Partition* next;
  struct Session* session;
  const Opened* opened;
  Json record, variants;
  KilnPartition loaded;
  _Atomic(struct Fallback*) fallback;
  size_t input_count, output_count;
  KilnPort ports[];
} Partition;

typedef struct Session {
  Settings settings;
  void* logger;
  Opened* archives;
  Partition* partitions;
  atomic_bool has_warned;
} Session;

// messages.c
#ifdef __GNUC__
#define PRINTS(format_position) __attribute__((format(printf, format_position, format_position + 1)))
#else
#define PRINTS(format_position)
#endif
#define MESSAGE_PREFIX "ortkiln: "
PRINTS(1) void* kiln_refuse(const char* format, ...);
PRINTS(2) void kiln_warn(void* logger, const char* format, ...);
#define NO_MEMORY kiln_refuse("out of memory")

// settings.c
void* kiln_read_settings(const char* provider_name, void* session_options, void* logger, Settings* settings);
void kiln_free_settings(Settings* settings);
// Without the spaces, byte order mark and quotes around it. Free it. NULL if nothing is left.
char* kiln_clean(const char* text);

// files.c
void* kiln_map_side_file(const char* model, const char* name, Opened* opened);
// False unless this user has a key that is private.
bool kiln_read_key(uint8_t key[KILN_KEY_BYTES]);

// graph.c. The caller frees the lists, which end in a NULL, and the text, which is NULL for a missing attribute.
void* kiln_list_nodes(void* graph, void*** nodes);
void* kiln_list_ports(void* node, bool of_outputs, void*** values, size_t* count);
void* kiln_find_attribute(void* node, const char* name);  // Returns the OrtOpAttr, or NULL.
size_t kiln_text_size(void* attribute);
char* kiln_read_text(void* node, const char* name);
bool kiln_read_switch(void* node, const char* name);  // A missing one is on.
bool kiln_is_free_context(void* node);
int kiln_element_type(void* value);
const char* kiln_value_name(void* value);

// archives.c
void* kiln_add_archive(Session* session, void* graph, void* node);
void* kiln_find_archive(const Session* session, void* node, const Opened** found);
void kiln_close_archives(Session* session);

// partitions.c
void* kiln_create_partition(Provider* provider, void* node, void* fused_node, void** result);
void* kiln_answer_run(Partition* partition, KilnCall* call);  // one that no program has finished
void kiln_close_partitions(Session* session);

// fallback.c: the partition's source graph in a session of the CPU provider.
void* kiln_open_fallback(Partition* partition);
void* kiln_run_fallback(Partition* partition, KilnCall* call);
void kiln_close_fallback(struct Fallback* fallback);
