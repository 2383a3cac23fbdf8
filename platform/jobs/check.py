"""`check`: list a data set's cases and every problem."""

from collections.abc import Sequence

from omtseg.data.find.files import MODALITIES
from omtseg.data.find.options import ReadOptions
from omtseg.runs.checking import CheckedData, check_cases


def check(data: str, reading: ReadOptions = ReadOptions(), modalities: Sequence[str] = MODALITIES) -> CheckedData:
    """Read every case in `data` with every check."""
    return check_cases(data, reading, modalities)
