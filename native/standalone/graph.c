// Reads ONNX Runtime's nodes.

#include <stdlib.h>
#include <string.h>

#include "standalone.h"

static bool succeeds(void* status) {
  kiln_api->ReleaseStatus(status);
  return !status;
}

static void* list(void* (*count_items)(void*, size_t*), void* (*get_items)(void*, void**, size_t), void* owner,
                  void*** items, size_t* count) {
  *items = NULL;
  TRY(count_items(owner, count));
  if (!(*items = calloc(*count + 1, sizeof(void*)))) return NO_MEMORY;
  return get_items(owner, *items, *count);
}

void* kiln_list_nodes(void* graph, void*** nodes) {
  return list(kiln_api->Graph_GetNumNodes, kiln_api->Graph_GetNodes, graph, nodes, &(size_t){0});
}

void* kiln_list_ports(void* node, bool of_outputs, void*** values, size_t* count) {
  if (of_outputs) return list(kiln_api->Node_GetNumOutputs, kiln_api->Node_GetOutputs, node, values, count);
  return list(kiln_api->Node_GetNumInputs, kiln_api->Node_GetInputs, node, values, count);
}

static const char* text_of(void* (*get_text)(void*, const char**), void* owner) {
  const char* text = NULL;
  return owner && succeeds(get_text(owner, &text)) && text ? text : "";
}

void* kiln_find_attribute(void* node, const char* name) {
  void **attributes, *found = NULL;
  size_t count;
  if (succeeds(list(kiln_api->Node_GetNumAttributes, kiln_api->Node_GetAttributes, node, &attributes, &count))) {
    for (size_t i = 0; i < count; i++) {
      if (!strcmp(text_of(kiln_api->OpAttr_GetName, attributes[i]), name)) found = attributes[i];
    }
  }
  free(attributes);
  return found;
}

// Without a buffer the call reports the size, and fails unless that is zero.
size_t kiln_text_size(void* attribute) {
  size_t size = 0;
  if (attribute) succeeds(kiln_api->ReadOpAttr(attribute, ORT_OP_ATTR_STRING, NULL, 0, &size));
  return size;
}

char* kiln_read_text(void* node, const char* name) {
  void* attribute = kiln_find_attribute(node, name);
  size_t size = kiln_text_size(attribute);
  char* text = size ? calloc(size + 1, 1) : NULL;
  if (text) succeeds(kiln_api->ReadOpAttr(attribute, ORT_OP_ATTR_STRING, text, size, &size));
  return text;
}

bool kiln_read_switch(void* node, const char* name) {
  void* attribute = kiln_find_attribute(node, name);
  int64_t value = 1;
  if (attribute) succeeds(kiln_api->ReadOpAttr(attribute, ORT_OP_ATTR_INT, &value, sizeof value, &(size_t){0}));
  return value;
}

bool kiln_is_free_context(void* node) {
  if (strcmp(text_of(kiln_api->Node_GetOperatorType, node), "EPContext") ||
      strcmp(text_of(kiln_api->Node_GetDomain, node), "com.microsoft") || *text_of(kiln_api->Node_GetEpName, node))
    return false;
  char* source = kiln_read_text(node, "source");
  bool is_ours = source && !strcmp(source, "ortkiln");
  free(source);
  return is_ours;
}

int kiln_element_type(void* value) {
  void *info = NULL, *tensor = NULL;
  int type = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
  if (value && succeeds(kiln_api->GetValueInfoTypeInfo(value, &info)) && info &&
      succeeds(kiln_api->CastTypeInfoToTensorInfo(info, &tensor)) && tensor)
    succeeds(kiln_api->GetTensorElementType(tensor, &type));
  return type;
}

const char* kiln_value_name(void* value) { return text_of(kiln_api->GetValueInfoName, value); }
