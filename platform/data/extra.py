"""The libraries for DICOM and raw scans are an extra, which may not be installed."""

from importlib.util import find_spec

from omtseg.errors import InputError

# By name, so that the command works however omtseg was installed.
CLINICAL = ("dcm2niix", "deepbet", "highdicom", "pydicom")


def require_clinical(module: str, what: str) -> None:
    """Raise InputError with the install command if `module`, which `what` needs, is missing."""
    if find_spec(module) is None:
        raise InputError(f"{what} needs the clinical extra. Install it with: pip install {' '.join(CLINICAL)}")
