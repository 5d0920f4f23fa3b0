"""Finding a private name that a release may lack."""

import importlib
from typing import Any


def find_attribute(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        return None
