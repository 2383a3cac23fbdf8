"""Which scan's grid a case's mask lies on."""

from collections.abc import Collection

REFERENCES = ("t1ce", "flair", "t2", "t1")


def reference_sequence(sequences: Collection[str]) -> str:
    """The first of `REFERENCES` that the case has, or else its own first."""
    return next(name for name in (*REFERENCES, *sequences) if name in sequences)
