// The shim's way into Python.

#pragma once
#include <stdbool.h>

// Starts Python unless it runs, and imports the provider's Python side, which installs its hooks. Returns NULL, or a
// message that says why it could not. ONNX Runtime registers one library at a time, so this takes no lock.
//
// Python's side belongs to the library that was installed with it. If this is another, nothing is imported, and
// `installed_entry` is set to that library's CreateEpFactories.
const char* kiln_import_provider(void** installed_entry);

bool kiln_python_is_running(void);
