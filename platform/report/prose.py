"""Small helpers for sentences that are written from figures."""

from collections.abc import Sequence


def listed(items: Sequence[str]) -> str:
    """`a`, `a and b`, or `a, b and c`."""
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def counted(count: int, noun: str) -> str:
    """`1 case` or `1,200 cases`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
