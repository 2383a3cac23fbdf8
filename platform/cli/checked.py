"""What `omtseg check` prints."""

from typing import TYPE_CHECKING

from omtseg.cli import printing
from omtseg.errors import Failure

if TYPE_CHECKING:
    from omtseg.runs.cases.checking import CheckedData


def print_checked(checked: "CheckedData") -> None:
    """The cases and every problem. Ends with status 1 if there is one."""
    if checked.series:
        uses = [vars(use) | {"taken_for": use.sequence or "-"} for use in checked.series]
        printing.table(uses, ("case", "series", "description", "shape", "spacing_mm", "taken_for", "reason"))
        print()
    regions = (region for entry in checked.entries for region in entry.summary.region_ml or ())
    columns = {region: "brain_region_ml" if region == "brain" else f"{region}_ml" for region in regions}
    rows = [
        {
            **dict(entry.summary),
            "case": entry.files.name,
            "patient": entry.files.patient,
            "sequences": ",".join(entry.files.scans),
            "labels": (entry.summary.scheme or "?") if entry.summary.labelled else "none",
            **{columns[region]: ml for region, ml in (entry.summary.region_ml or {}).items()},
            "status": printing.case_status(entry.summary),
        }
        for entry in checked.entries
    ]
    shown = ("case", "patient", "sequences", "shape", "spacing_mm", "labels", "brain_ml", *columns.values(), "status")
    printing.table(rows, shown)
    print(f"Sequences: {', '.join(checked.sequences)}.")
    for note in checked.notes:
        print(note)
    for entry in checked.entries:
        if entry.summary.preparation:
            print(f"Prepared {entry.files.name}: {entry.summary.preparation}.")
        if entry.summary.review_reasons:
            print(f"Review {entry.files.name}: {'; '.join(entry.summary.review_reasons)}.")
    print(f"{sum(row['status'] != 'problem' for row in rows)} usable case(s).")
    twice = [
        Failure(case=names[0], message=f"{' and '.join(names)} are the same scan. Keep one.")
        for names in checked.duplicates
    ]
    printing.exit_on(checked.problems + twice)
