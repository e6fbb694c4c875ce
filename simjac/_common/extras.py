"""Optional packages, imported when first needed."""

import importlib
from typing import Any


def optional(module: str, extra: str) -> Any:
    """Imports `module`, or says which of simjac's extras brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module.partition('.')[0]}, which did not import ({error}). Install it "
            f"with: pip install 'simjac[{extra}]'"
        ) from error
