// Finds the archives of a model's EPContext nodes, and decides whether to trust them.

#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../executor/platform.h"
#include "standalone.h"

#define NOTES_BYTES 8  // of the checksum

static void* read_embedded(void* node, Opened* opened) {
  void* attribute = kiln_find_attribute(node, "ep_cache_context");
  if (!(opened->size = kiln_text_size(attribute))) return NULL;
  if (!(opened->pages = kiln_map_pages(opened->size))) return NO_MEMORY;
  kiln_prefer_huge_pages(opened->pages, opened->size);
  return kiln_api->ReadOpAttr(attribute, ORT_OP_ATTR_STRING, opened->pages, opened->size, &(size_t){0});
}

// With a weights folder, ONNX Runtime says that the model lies there.
static bool is_in_weights_folder(const Settings* settings, const char* name) {
  char* path;
  if (asprintf(&path, "%s/%s", settings->weights_folder, name) < 0) return false;
  bool exists = !access(path, F_OK);
  free(path);
  return exists;
}

static void* read_side_file(const Settings* settings, void* graph, void* node, Opened* opened) {
  const char* model;
  TRY(kiln_api->Graph_GetModelPath(graph, &model));
  char* name = kiln_read_text(node, "ep_cache_context");
  if (!name) return kiln_refuse("its side file has no name");
  if (!*model || (settings->weights_folder && settings->named_path && !is_in_weights_folder(settings, name)))
    model = settings->named_path;
  void* status = model ? kiln_map_side_file(model, name, opened)
                       : kiln_refuse("it has a side file, and the model has no path; set the session entry "
                                     "'ep.context_file_path' to the model's path");
  free(name);
  return status;
}

static bool is_named(const Opened* opened) {
  char notes[2 * NOTES_BYTES + 1];
  for (int i = 0; i < NOTES_BYTES; i++) snprintf(notes + 2 * i, 3, "%02x", (uint8_t)opened->pages[CHECKSUM_OFFSET + i]);
  return !strcmp(notes, opened->notes);
}

static void* require_trust(const Settings* settings, Opened* opened) {
  if (settings->trust == TRUST_ANYBODY) return NULL;
  if (settings->trust == TRUST_NOBODY) return kiln_refuse("load_compiled is off, and compiling it again needs Python");
  uint8_t key[KILN_KEY_BYTES];
  size_t size = kiln_signed_size(&opened->archive);
  if (size && kiln_read_key(key)) {
    if (!(opened->signed_copy = malloc(size))) return NO_MEMORY;
    kiln_copy_signed(&opened->archive, opened->signed_copy);
    if (kiln_is_signed_with(&opened->archive, key)) return NULL;
  }
  return kiln_refuse(
      "it is not signed with this user's key, so its code is not trusted, and compiling it again needs Python. Name "
      "the key that signed it in ORTKILN_KEY_FILE or, if you trust the file as you would a program, set "
      "load_compiled=1 or ORTKILN_LOAD_COMPILED=1");
}

static void* open_archive(const Settings* settings, void* graph, void* node, Opened* opened) {
  bool is_embedded = kiln_read_switch(node, "embed_mode");
  TRY(is_embedded ? read_embedded(node, opened) : read_side_file(settings, graph, node, opened));
  const char* problem = kiln_open_archive(&opened->archive, opened->pages, opened->size, !is_embedded);
  if (problem) return kiln_refuse("%s", problem);
  if (!is_named(opened)) return kiln_refuse("it was altered: its archive or side file is that of another model");
  Json code = kiln_content(&opened->archive, "code");
  long long version = json_natural(json_get(code, "version"));
  if (version != KILN_CODE_VERSION) {
    return kiln_refuse("its code is of version %lld, and this release of ortkiln runs version %d; compile it again",
                       version, KILN_CODE_VERSION);
  }
  TRY(require_trust(settings, opened));
  opened->target = kiln_choose_target(code, settings->targets);
  return NULL;
}

static Opened* find_opened(const Session* session, void* node) {
  char* notes = kiln_read_text(node, "notes");
  Opened* opened = notes ? session->archives : NULL;
  while (opened && strcmp(opened->notes, notes)) opened = opened->next;
  free(notes);
  return opened;
}

// ONNX Runtime swallows an error while nodes are claimed, so one is kept until the node is compiled.
void* kiln_add_archive(Session* session, void* graph, void* node) {
  if (!kiln_read_switch(node, "main_context") || find_opened(session, node)) return NULL;
  char* notes = kiln_read_text(node, "notes");
  if (!notes) return NULL;
  Opened* opened = malloc(sizeof(Opened));
  if (!opened) {
    free(notes);
    return NO_MEMORY;
  }
  *opened = (Opened){.next = session->archives, .notes = notes};
  session->archives = opened;
  opened->status = open_archive(&session->settings, graph, node, opened);
  return NULL;
}

void* kiln_find_archive(const Session* session, void* node, const Opened** found) {
  if (!(*found = find_opened(session, node))) return kiln_refuse("the node that holds its archive is missing");
  return (*found)->status ? kiln_fail(kiln_api->GetErrorMessage((*found)->status)) : NULL;
}

void kiln_close_archives(Session* session) {
  for (Opened* opened; (opened = session->archives) != NULL; free(opened)) {
    session->archives = opened->next;
    kiln_api->ReleaseStatus(opened->status);
    kiln_close_archive(&opened->archive);
    if (opened->pages) kiln_unmap_pages(opened->pages, opened->size);
    free(opened->signed_copy);
    free(opened->notes);
  }
}
