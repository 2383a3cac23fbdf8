"""`check`: list a data set's cases and every problem."""

from collections.abc import Sequence

from omtseg.config.sequences import GLIOMA_SEQUENCES
from omtseg.data.find.options import ReadOptions
from omtseg.runs.checking import CheckedData, check_cases


def check(data: str, reading: ReadOptions = ReadOptions(), modalities: Sequence[str] = GLIOMA_SEQUENCES) -> CheckedData:
    """Read every case in `data` with every check."""
    return check_cases(data, reading, modalities)
