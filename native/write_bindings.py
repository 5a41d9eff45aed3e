"""Parses the C declarations at build time, so that no process pays for importing and running cffi's parser."""

import sys
from pathlib import Path

from cffi import FFI

output, *headers = sys.argv[1:]
ffi = FFI()
for header in headers:
    ffi.cdef(Path(header).read_text().replace("KILN_EXPORT ", ""))
ffi.set_source("ortkiln._bindings", None)
ffi.emit_python_code(output)
