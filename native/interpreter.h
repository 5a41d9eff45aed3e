// The shim's way into Python.

#pragma once
#include <stdbool.h>

// Starts Python unless it runs, and imports the provider's Python side, which installs its hooks. If there is no
// Python and none was asked for, it installs those that only load compiled models. Returns NULL, or a message that says
// why it could do neither. ONNX Runtime registers one library at a time, so this takes no lock.
//
// Python's side belongs to the library that was installed with it. If this is another, nothing is imported, and
// `installed_entry` is set to that library's CreateEpFactories.
const char* kiln_import_provider(void** installed_entry);

// False once Python has exited.
bool kiln_hooks_are_alive(void);

// From standalone/hooks.c: installs hooks that need no Python, which is absent for this reason. False without memory.
bool kiln_stand_alone(const char* reason);
extern bool kiln_stands_alone;  // once it has
