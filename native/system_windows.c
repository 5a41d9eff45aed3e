#define WIN32_LEAN_AND_MEAN
#include <windows.h>
// After windows.h, on which it depends.
#include <psapi.h>
#include <stdio.h>
#include <string.h>

#include "system.h"

#define COMMAND_SIZE (3 * KILN_PATH_SIZE)
#define MAX_MODULES 2048

static wchar_t* widen(const char* text, wchar_t* wide, int size) {
  if (!MultiByteToWideChar(CP_UTF8, 0, text, -1, wide, size)) wide[0] = L'\0';
  return wide;
}

static void narrow(const wchar_t* wide, char text[KILN_PATH_SIZE]) {
  if (!WideCharToMultiByte(CP_UTF8, 0, wide, -1, text, KILN_PATH_SIZE, NULL, NULL)) text[0] = '\0';
}

// A DLL names the libraries that it links against, so every library is shared.
void* kiln_load_library(const char* path, bool shared) {
  wchar_t wide[KILN_PATH_SIZE];
  return LoadLibraryExW(widen(path, wide, KILN_PATH_SIZE), NULL, LOAD_WITH_ALTERED_SEARCH_PATH);
}

const char* kiln_system_error(void) {
  static char message[KILN_PATH_SIZE];
  wchar_t wide[256] = L"";
  FormatMessageW(FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS, NULL, GetLastError(), 0, wide, 256, NULL);
  narrow(wide, message);
  return message;
}

void* kiln_find_symbol(void* library, const char* name) {
  if (library) return (void*)GetProcAddress(library, name);
  HMODULE modules[MAX_MODULES];
  DWORD size;
  if (!K32EnumProcessModules(GetCurrentProcess(), modules, sizeof(modules), &size)) return NULL;
  void* symbol = NULL;
  for (size_t i = 0; i < size / sizeof(HMODULE) && i < MAX_MODULES && !symbol; i++) {
    symbol = (void*)GetProcAddress(modules[i], name);
  }
  return symbol;
}

void kiln_own_path(char path[KILN_PATH_SIZE]) {
  static const wchar_t landmark = 0;
  HMODULE library;
  wchar_t wide[KILN_PATH_SIZE] = L"";
  DWORD flags = GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT;
  if (GetModuleHandleExW(flags, &landmark, &library)) GetModuleFileNameW(library, wide, KILN_PATH_SIZE);
  narrow(wide, path);
  for (char* separator = path; (separator = strchr(separator, '\\')) != NULL;) *separator = '/';
}

bool kiln_path_exists(const char* path) {
  wchar_t wide[KILN_PATH_SIZE];
  return GetFileAttributesW(widen(path, wide, KILN_PATH_SIZE)) != INVALID_FILE_ATTRIBUTES;
}

void kiln_read_variable(const char* name, char value[KILN_PATH_SIZE]) {
  wchar_t wide_name[64], wide[KILN_PATH_SIZE] = L"";
  GetEnvironmentVariableW(widen(name, wide_name, 64), wide, KILN_PATH_SIZE);
  narrow(wide, value);
}

// Plain quotes are enough: no argument holds a double quote or ends in a backslash.
static void join(const char* const* command, char line[COMMAND_SIZE]) {
  for (int length = 0; *command && length < COMMAND_SIZE; command++) {
    length += snprintf(line + length, COMMAND_SIZE - length, "\"%s\" ", *command);
  }
}

static void read_to_end(HANDLE input, char* output, size_t size) {
  size_t length = 0;
  for (DWORD count; ReadFile(input, output + length, (DWORD)(size - 1 - length), &count, NULL);) {
    length += count;
    if (length == size - 1) memmove(output, output + size / 2, length -= size / 2);
  }
  output[length] = '\0';
}

void kiln_capture(const char* const* command, char* output, size_t size) {
  HANDLE reader, writer;
  if (!CreatePipe(&reader, &writer, NULL, 0)) {
    snprintf(output, size, "%s", kiln_system_error());
    return;
  }
  SetHandleInformation(writer, HANDLE_FLAG_INHERIT, HANDLE_FLAG_INHERIT);
  char line[COMMAND_SIZE];
  wchar_t wide[COMMAND_SIZE];
  join(command, line);
  widen(line, wide, COMMAND_SIZE);
  STARTUPINFOW start = {.cb = sizeof(start), .dwFlags = STARTF_USESTDHANDLES, .hStdOutput = writer, .hStdError = writer};
  PROCESS_INFORMATION child;
  bool started = CreateProcessW(NULL, wide, NULL, NULL, TRUE, CREATE_NO_WINDOW, NULL, NULL, &start, &child);
  if (!started) snprintf(output, size, "%s", kiln_system_error());
  CloseHandle(writer);
  if (started) {
    read_to_end(reader, output, size);
    CloseHandle(child.hThread);
    CloseHandle(child.hProcess);
  }
  CloseHandle(reader);
}
