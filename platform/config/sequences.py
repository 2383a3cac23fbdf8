"""The names of MRI sequences. Any name will do, and the four of BraTS are known under all their usual spellings."""

import re

GLIOMA_SEQUENCES = ("flair", "t1", "t1ce", "t2")

GAP = r"[-_. ]"
_T1 = rf"t1(?:w|wi|{GAP}?weighted)?"
# Tried in this order, so that "t1_ce" is not T1 and "t2_flair" is not T2.
SPELLINGS = {
    "flair": rf"(?:t2w?{GAP}?)?flair|fla|t2f|fl(?=_(?:to_sri|rai|raw))",
    "t1ce": rf"{_T1}{GAP}?(?:\+?c|ce|gd|gado?|km|post(?:{GAP}?(?:contrast|gad))?|contrast)|(?:ce|gd){GAP}?{_T1}|ct1",
    "t1": rf"{_T1}(?:{GAP}?(?:n|native|pre(?:{GAP}?contrast)?))?",
    "t2": rf"t2(?:w|wi|{GAP}?weighted)?",
}


def sequence_named(text: str) -> str:
    """The one name of a sequence: `t1ce` for T1c or T1-Gd, and any other in lower case.

    Example:
        >>> sequence_named("T1Gd"), sequence_named("ADC")
        ('t1ce', 'adc')
    """
    name = text.strip().lower()
    return next((known for known, pattern in SPELLINGS.items() if re.fullmatch(pattern, name)), name)


def sequence_order(name: str) -> tuple[int, str]:
    """A sort key that puts FLAIR, T1, T1CE and T2 first, and the others in the order of the alphabet."""
    return (GLIOMA_SEQUENCES.index(name) if name in GLIOMA_SEQUENCES else len(GLIOMA_SEQUENCES)), name
