"""What a check found, and whether that refuses the case or flags it for review."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from omtseg.errors import InputError

TRUST_REMEDY = "If you have looked and the files are right, pass --trust-names."


@dataclass(frozen=True)
class Finding:
    reason: str  # a phrase for `review_reason`. It names no file, because paths can name patients
    remedy: str
    about: tuple[str, ...]  # the sequences concerned, or "label"
    clear: bool = False  # whether the evidence is enough to refuse the case
    cure: Literal["registration", "stripping"] | None = None  # what omtseg itself can do about it


def refuse_or_flag(findings: Iterable[Finding], paths: Mapping[str, str], *, trust: bool) -> tuple[str, ...]:
    """Raise InputError for the first clear finding, unless `trust` is set. Otherwise return every reason."""
    reasons = []
    for finding in findings:
        if finding.clear and not trust:
            files = ", ".join(dict.fromkeys(paths[name] for name in finding.about))
            raise InputError(f"{files}: {finding.reason}. {finding.remedy} {TRUST_REMEDY}")
        reasons.append(finding.reason)
    return tuple(reasons)
