"""An execution provider for stock ONNX Runtime that compiles models with IREE."""

import lazy_loader

from ortkiln import forks  # noqa: F401 (its handlers must be in place before a fork can interrupt a lazy import)

__version__ = "0.1.0"

# The public names are listed in __init__.pyi. Each is imported at first use, so that `import ortkiln` stays light.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
