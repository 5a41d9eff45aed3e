#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "standalone.h"

#define MESSAGE_SIZE 8192

// Messages quote a model's own text, which must not steer a terminal or forge a line of a log.
static void write_message(char* message, size_t size, const char* format, va_list arguments) {
  vsnprintf(message, size, format, arguments);
  for (; *message; message++) {
    if ((unsigned char)*message < ' ' || *message == 0x7F) *message = ' ';
  }
}

void* kiln_refuse(const char* format, ...) {
  char message[MESSAGE_SIZE] = MESSAGE_PREFIX;
  va_list arguments;
  va_start(arguments, format);
  write_message(message + strlen(message), sizeof message - strlen(message), format, arguments);
  va_end(arguments);
  return kiln_fail(message);
}

void kiln_warn(void* logger, const char* format, ...) {
  char message[MESSAGE_SIZE];
  va_list arguments;
  va_start(arguments, format);
  write_message(message, sizeof message, format, arguments);
  va_end(arguments);
  void* status = kiln_api->Logger_LogMessage(logger, ORT_LOGGING_LEVEL_WARNING, message, "ortkiln", 0, "IREE");
  kiln_api->ReleaseStatus(status);
}
