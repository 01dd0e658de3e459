"""Importing bitsandbytes without network access."""

import logging
import sys
from functools import cache
from importlib import import_module
from types import ModuleType


@cache
def load_bitsandbytes() -> ModuleType:
    """Import and return bitsandbytes. Call this before peft or transformers imports it.

    On a CPU with AVX-512 bf16, its import downloads and runs a kernel from the Hub, with no timeout. It uses its
    built-in kernel if the `kernels` package cannot be imported, so that package is hidden during the import.
    """
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # It advises installing `kernels`.
    kernels_module = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]  # the documented way to make an import fail
    try:
        return import_module("bitsandbytes")
    finally:
        if kernels_module:
            sys.modules["kernels"] = kernels_module
        else:
            sys.modules.pop("kernels", None)
