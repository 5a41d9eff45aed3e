"""Turns ortkiln on when the program imports ONNX Runtime, and then gives way to the Python's own sitecustomize."""

import os
import sys


def _enable():  # type: ignore[no-untyped-def]
    try:
        from ortkiln.auto.control import enable_for_exec

        enable_for_exec()
    except Exception as error:  # The program's import of ONNX Runtime must go on.
        if getattr(error, "name", None) != "ortkiln":  # A Python that lacks it is no fault.
            sys.stderr.write("ortkiln stays off: " + str(error) + "\n")


def _start():  # type: ignore[no-untyped-def]
    if sys.version_info >= (3, 11):  # noqa: UP036 (an older Python may be among the program's children)
        from ortkiln_import_hook import AfterImport  # type: ignore[import-not-found]

        for name in ("onnxruntime", "onnxruntime_genai"):
            AfterImport(name, _enable)
    here = os.path.dirname(__file__)  # noqa: PTH120
    sys.path[:] = [entry for entry in sys.path if entry != here]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    _start()  # type: ignore[no-untyped-call]
