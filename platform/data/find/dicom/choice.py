"""Choose one series of a study for each sequence, and say why each other series is not used."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from omtseg.data.find import names
from omtseg.data.find.dicom import identity
from omtseg.data.find.dicom.contrast import UNCLEAR, in_time, tell_contrast
from omtseg.data.find.dicom.studies import Scan, Study
from omtseg.data.find.dicom.weighting import LOCALISER, UNKNOWN, Verdict, is_derived, weighting

WHOLE_BRAIN_MM = 110
SIMILAR_THICKNESS = 1.25  # slices within this factor of the thinnest are as good

_BY_MANIFEST = "Choose the series by their numbers in a manifest, with the columns dicom,flair,t1,t1ce,t2."


@dataclass
class Choice:
    chosen: dict[str, Scan] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)  # for every series, by its label
    problem: str | None = None  # why the study cannot be used as it is


def choose(study: Study, wanted: Sequence[str], given: Mapping[str, Scan | None] | None = None) -> Choice:
    """The series for each of `wanted` that the study has. `given` are the user's choices, with None for no series."""
    given = given or {}
    verdicts = dict(zip((scan.label for scan in study.scans), _verdicts(study, wanted), strict=True))
    choice = Choice(reasons={label: verdict.reason for label, verdict in verdicts.items()})
    free = [scan for scan in study.scans if scan not in given.values()]
    problems = []

    def taken_for(*sequences: str) -> list[Scan]:
        return [scan for scan in free if verdicts[scan.label].sequence in sequences]

    for sequence in wanted:
        candidates = list(filter(None, [given[sequence]])) if sequence in given else taken_for(sequence)
        sound = [scan for scan in candidates if not scan.stack.fault]
        best = _best(sound, study, sequence, choice.reasons) if sound else []
        if len(best) == 1:
            choice.chosen[sequence] = best[0]
            if sequence in given:
                choice.reasons[best[0].label] = "the user's choice"
        elif best:
            problems.append(f"Several series could be the {sequence} scan: {listed(best)}. {_BY_MANIFEST}")
        elif candidates:
            faults = "; ".join(f"{listed([scan])} {scan.stack.fault}" for scan in candidates)
            problems.append(f"The {sequence} scan is not one whole volume: {faults}. Export the series again.")
    if missing := [sequence for sequence in wanted if sequence not in given and not taken_for(sequence)]:
        if {"t1", "t1ce"} & set(missing) and (unclear := taken_for(UNCLEAR)):
            problems.append(f"Nothing says which of these has contrast: {listed(unclear)}. {_BY_MANIFEST}")
        elif unknown := [scan for scan in taken_for(UNKNOWN) if not scan.stack.fault]:
            problems.append(
                f"The headers of {listed(unknown)} name no sequence, so the missing {' or '.join(missing)} scan may be "
                f"among them. {_BY_MANIFEST}"
            )
    for scan in study.scans:
        kind = verdicts[scan.label].sequence
        is_spare = scan not in choice.chosen.values() and kind not in (None, UNKNOWN, UNCLEAR)
        if scan.stack.fault and scan.header.acquisition.modality in ("MR", "CT"):
            choice.reasons[scan.label] += f"; it {scan.stack.fault}"
        elif is_spare and (kind in given or kind not in wanted):
            choice.reasons[scan.label] = f"a {kind}, but {'overruled' if kind in given else 'not needed'}"
    choice.problem = " ".join(problems) or None
    return choice


def description(scan: Scan) -> str:
    return identity.shown(scan.header.acquisition.description or scan.header.acquisition.protocol, scan.header.person)


def listed(scans: Sequence[Scan]) -> str:
    return ", ".join(
        f"series {scan.label}" + (f" ({description(scan)})" if description(scan) else "") for scan in scans
    )


def _verdicts(study: Study, wanted: Sequence[str]) -> list[Verdict]:
    acquisitions = [scan.header.acquisition for scan in study.scans]
    timings = defaultdict(set)
    for one in acquisitions:
        timings[one.protocol].add(round(math.log2(one.echo_ms or 1)))
    # GE names the protocol after the whole examination, as in "BRAIN +C DWI".
    acquisitions = [replace(one, protocol="") if len(timings[one.protocol]) > 1 else one for one in acquisitions]
    verdicts = list(map(weighting, acquisitions))
    # Some archives mark every image that they export as derived.
    has_originals = any(
        verdict.sequence and not is_derived(one) for one, verdict in zip(acquisitions, verdicts, strict=True)
    )
    further = names.further_sequences(wanted)
    for at, scan in enumerate(study.scans):
        named = names.parse_stem(acquisitions[at].description, further).role if further else None
        if named in further:
            verdicts[at] = Verdict(named, "its description")
        elif verdicts[at].sequence and (scan.stack.orientations == 3 or scan.stack.shape[2] == 1 < len(study.scans)):
            verdicts[at] = Verdict(None, LOCALISER)
        elif verdicts[at].sequence and has_originals and is_derived(acquisitions[at]):
            verdicts[at] = Verdict(None, "derived from another series")
    return tell_contrast(acquisitions, verdicts)


def _best(candidates: list[Scan], study: Study, sequence: str, reasons: dict[str, str]) -> list[Scan]:
    """The candidates that no rule sets behind another. The others' `reasons` say which rule did."""
    labels = (scan.label for scan in study.scans)
    times = dict(zip(labels, in_time([scan.header.acquisition for scan in study.scans]), strict=True))

    def thickness_mm(scan: Scan) -> float:
        return max(scan.stack.spacing_mm or ())

    def covering(scans: list[Scan]) -> list[Scan]:
        enough_mm = min(WHOLE_BRAIN_MM, 0.9 * max(scan.stack.least_extent_mm for scan in scans))
        return [scan for scan in scans if scan.stack.least_extent_mm >= enough_mm]

    def thin(scans: list[Scan]) -> list[Scan]:
        return [scan for scan in scans if thickness_mm(scan) <= SIMILAR_THICKNESS * min(map(thickness_mm, scans))]

    rules: dict[str, Callable[[list[Scan]], list[Scan]]] = {
        "covers more of the brain": covering,
        "has thinner slices": thin,
        "is axial": lambda scans: [scan for scan in scans if scan.stack.plane == "axial"],
        "is corrected for the coil's shading": lambda scans: [
            scan for scan in scans if "NORM" in scan.header.acquisition.image_type
        ],
        # A scan is repeated because the first was poor.
        "is later": lambda scans: [
            scan for scan in scans if times[scan.label] == max(times[one.label] for one in scans)
        ],
    }
    lost: dict[str, str] = {}
    for advantage, rule in rules.items():
        kept = rule(candidates) or candidates
        lost |= {scan.label: advantage for scan in candidates if scan not in kept}
        candidates = kept
    for label, advantage in lost.items():
        reasons[label] = f"also a {sequence}, but series {candidates[0].label} {advantage}"
    return candidates
