import pytest

from omtseg.data.case import read_case
from omtseg.data.find.discovery import find_cases
from omtseg.data.phantoms import make_phantom, write_phantom
from omtseg.infer import Segmenter
from omtseg.infer.review import review_volume


@pytest.mark.parametrize(
    "tumour_ml, brain_ml, reasons",
    [
        (0, 1400, ["nothing detected"]),
        (320, 1700, []),
        (1700, 9000, ["the tumour is implausibly large: 1,700 mL, or 19% of the brain"]),
        (120, 200, ["the tumour is implausibly large: 120 mL, or 60% of the brain"]),
    ],
)
def test_an_impossible_volume_is_flagged(tumour_ml, brain_ml, reasons):
    assert review_volume(tumour_ml, brain_ml) == reasons


def test_a_trusted_fault_of_the_scans_leads_the_reasons_of_the_result(trained_run, tmp_path):
    phantom = make_phantom(77)
    phantom.image[[1, 2]] = phantom.image[[2, 1]]
    write_phantom(str(tmp_path), phantom)
    (files,) = find_cases(str(tmp_path), trust=True).cases
    row = Segmenter.load(trained_run / "model").segment(read_case(files)).row
    assert row["review"] and row["review_reason"].startswith("t1 and t1ce seem to be swapped")
