// The shim's way into Python.

#pragma once
#include <stdbool.h>

// Imports the provider's Python side, which installs its hooks. Returns NULL, or a message that says why it could not.
const char* kiln_import_provider(void);

bool kiln_python_is_running(void);

// Has Python raise KeyboardInterrupt when it next can.
void kiln_interrupt_python(void);
