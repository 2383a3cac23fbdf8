"""A quicker start and end. For one case, importing takes longer than segmenting."""

import atexit
import gc
import importlib
import sys

_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def spare_garbage_collection() -> None:
    """PyTorch's import makes many objects that live to the end. They need not be searched then, nor again at exit."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)


def import_nibabel_alone() -> None:
    """nibabel would import pydicom, and that requests, only to parse a kind of header extension that we never read."""
    if "pydicom" not in sys.modules:
        sys.modules["pydicom"] = None  # type: ignore[assignment]
        try:
            importlib.import_module("nibabel")
        finally:
            del sys.modules["pydicom"]
