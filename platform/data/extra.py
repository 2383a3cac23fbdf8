"""The libraries for DICOM and raw scans are an extra, which may not be installed."""

from importlib.util import find_spec

from omtseg.errors import InputError


def require_clinical(module: str, what: str) -> None:
    """Raise InputError with the install command if `module`, which `what` needs, is missing."""
    if find_spec(module) is None:
        raise InputError(f"{what} needs the clinical extra. In omtseg's source folder, run: pip install '.[clinical]'")
