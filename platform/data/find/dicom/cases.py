"""A case for each study, with an account of every series."""

from collections.abc import Mapping

from omtseg.data.find.dicom.choice import Choice, choose, description, listed
from omtseg.data.find.dicom.studies import Scan, Sorted, Study
from omtseg.data.find.files import CaseFiles, Found, Problem, Series, SeriesUse, Visit
from omtseg.data.find.request import ChosenSequences, Request, choose_sequences
from omtseg.errors import InputError

_MOST_LISTED = 12


def dicom_cases(dicom: Sorted, request: Request) -> Found:
    sequences = choose_sequences(request, [])
    found = Found([], list(dicom.problems), [], sequences.names)
    with_mr = [
        study for study in dicom.studies if any(scan.header.acquisition.modality == "MR" for scan in study.scans)
    ]
    studies = with_mr or dicom.studies
    if others := len(dicom.studies) - len(studies):
        found.left_out.append(f"{others} study(ies) have no MR series, and are left out.")
    if dicom.unopened:
        found.left_out.append(
            f"{dicom.unopened} archive(s) are not opened, being in a zip or of another kind. Unpack any with scans."
        )
    if dicom.damaged:
        message = f"{dicom.damaged} DICOM file(s) cannot be read, so a scan may lack slices. Copy or export them again."
        found.problems.append(Problem("DICOM", message))
    for study in studies:
        choice = choose(study, sequences.names)
        found.series.extend(series_uses(study.name, study, choice))
        try:
            scans, series = chosen_series(study.name, study, choice, sequences, partial=request.partial)
        except InputError as error:
            found.problems.append(Problem(study.name, str(error)))
            continue
        found.cases.append(
            CaseFiles(
                study.name,
                scans,
                scheme=request.task,
                patient=study.patient,
                patient_source="DICOM id",
                trust=request.trust,
                series=series,
                visit=Visit(study.visit),
            )
        )
    return found


def chosen_series(
    case: str, study: Study, choice: Choice, sequences: ChosenSequences, *, partial: bool
) -> tuple[dict[str, str], dict[str, Series]]:
    """A case's `scans` and `series`. Raises InputError if the choice is in doubt, or a sequence is lacking."""
    if choice.problem:
        raise InputError(choice.problem)
    if missing := sequences.lacking(choice.chosen, partial=partial):
        unused = [scan for scan in study.scans if scan not in choice.chosen.values()]
        reasons = "; ".join(f"{listed([scan])}: {choice.reasons[scan.label]}" for scan in unused[:_MOST_LISTED])
        others = f" Not used: {reasons}{'; …' * (len(unused) > _MOST_LISTED)}." if unused else ""
        raise InputError(
            f"No series is a {' or '.join(missing)} scan.{others} "
            "Add the series, or choose it by its number in a manifest."
        )
    return as_scans(case, choice.chosen)


def as_scans(case: str, chosen: Mapping[str, Scan]) -> tuple[dict[str, str], dict[str, Series]]:
    """The stand-in path of each sequence, and the series of each stand-in path."""
    scans, series = {}, {}
    for sequence, scan in chosen.items():
        is_numbered_twice = sum(other.label == scan.label for other in chosen.values()) > 1
        name = f"series {scan.label}{f' ({sequence})' * is_numbered_twice} of {case}"
        scans[sequence], series[name] = name, Series(name, scan.stack.files, scan.archive, scan.stack.shape)
    return scans, series


def series_uses(case: str, study: Study, choice: Choice) -> list[SeriesUse]:
    sequence_of = {scan.label: sequence for sequence, scan in choice.chosen.items()}
    return [
        SeriesUse(
            case=case,
            series=scan.label,
            description=description(scan),
            shape=scan.stack.shape,
            spacing_mm=scan.stack.spacing_mm,
            sequence=sequence_of.get(scan.label),
            reason=choice.reasons[scan.label],
        )
        for scan in study.scans
    ]
