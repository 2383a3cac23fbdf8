"""`check`: list a data set's cases and every problem."""

from collections.abc import Sequence

from omtseg.data.find.files import MODALITIES
from omtseg.data.find.options import Reading
from omtseg.runs.checking import Checked, check_cases


def check(data: str, reading: Reading = Reading(), modalities: Sequence[str] = MODALITIES) -> Checked:
    """Read every case in `data` with every check."""
    return check_cases(data, reading, modalities)
