"""The settings of the BraTS 2023 lesion-wise rule for each of its challenges."""

import re
from dataclasses import dataclass

from omtseg.errors import InputError

# The diagonal of a BraTS volume, which the challenge gives to a mask with nothing to compare it with.
WORST_HD95_MM = 374.0


@dataclass(frozen=True)
class Rule:
    """Reference pieces that meet after `dilation` steps are one lesion. Those up to `ignored_mm3` are not scored."""

    name: str
    dilation: int
    ignored_mm3: float


RULES = {
    "GLI": Rule("BraTS-GLI", 3, 50),
    "SSA": Rule("BraTS-SSA", 3, 50),
    "PED": Rule("BraTS-PED", 3, 50),
    "MEN": Rule("BraTS-MEN", 1, 50),
    "MET": Rule("BraTS-MET", 1, 2),
}


def rule_named(name: str) -> Rule:
    """The rule called `MET` or `BraTS-MET`, in any letter case."""
    key = name.upper().removeprefix("BRATS-")
    if key not in RULES:
        raise InputError(f"There is no lesion-wise rule {name!r}. Choose one of {', '.join(RULES)}.")
    return RULES[key]


def rule_for_case(case: str) -> Rule:
    """The rule of the challenge in a BraTS 2023 id, and the glioma rule for any other name."""
    challenge = re.search(rf"BRATS[-_]({'|'.join(RULES)})[-_]", case.upper())
    return RULES[challenge[1] if challenge else "GLI"]
