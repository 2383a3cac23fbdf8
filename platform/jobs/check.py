"""`check`: list a data set's cases and every problem."""

from collections.abc import Sequence

from omtseg.data.find.options import ReadOptions
from omtseg.runs.cases.checking import CheckedData, check_cases


def check(
    data: str, reading: ReadOptions = ReadOptions(), modalities: Sequence[str] | None = None, *, partial: bool = False
) -> CheckedData:
    """Read every case in `data` with every check. `modalities` are the sequences that each must have.

    With `partial`, a case needs only one of them.

    Example:
        for problem in check("data/train", ReadOptions(labels="brats2023")).problems:
            print(problem["case"], problem["message"])
    """
    return check_cases(reading.find(data, modalities, partial=partial))
