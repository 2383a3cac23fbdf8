import random

import pytest

from omtseg.data.find.files import CaseFiles
from omtseg.data.find.patients import infer_patients
from omtseg.infer.follow_up import changes_by_case, visit_cells


def course(time_points, volumes_ml=None):
    rows = [
        {"case": str(number), "patient": "p", "time_point": name, "wt_ml": volumes_ml[number] if volumes_ml else 1}
        for number, name in enumerate(time_points)
    ]
    changes = changes_by_case(random.Random(0).sample(rows, len(rows)), ["wt_ml"])
    return [changes[row["case"]] for row in rows if changes]


@pytest.mark.parametrize(
    "time_points, days",
    [
        ("2023-12-30 20240102 2024.03.01", [0, 3, 62]),
        ("20240131T0900 20240131T1500", [0, 0]),
        ("12-30-2023 01-02-2024", [0, 3]),
        ("30/12/2023 1/2/2024", [0, 33]),
        ("01-02-2023 01-02-2024 01-03-2024", None),  # in this order, whether the day or the month comes first
        ("3-Dec-2023 14March2024", [0, 102]),
        ("ses-20231230 ses-20240102", [0, 3]),
        ("baseline week6 3months 1year", [0, 42, 91, 365]),
        ("week-000-1 week-000-2 week-044", [0, 0, 308]),
        ("preop postop pre_RT post-RT followup recurrence", None),
        ("baseline fu1 fu2 fu10", None),
        ("ses-1 ses-2 ses-10", None),
        ("baseline visit1 visit2", None),
        ("000 001 100", None),
        ("12/30/23 1/2/24", [0, 3]),
        ("15-Jan-24 10-Jan-25", [0, 361]),
        ("Dec_30_2023 Jan_2_2024", [0, 3]),
        ("30122023 02012024", [0, 3]),
        ("11-2023 03-2024", [0, 121]),
        ("cycle1_day15 cycle2_day1", None),
        ("preop postop_day3 postop_week6", None),
        ("baseline followup_3months 1year", [0, 91, 365]),
        ("preop postop1 postop2", None),
        ("baseline_day0 fu1_week6 fu2_week12", [0, 42, 84]),
        ("3_months 6months_1 6months_2", [0, 91, 91]),
    ],
)
def test_time_points_are_put_in_order(time_points, days):
    changes = course(time_points.split())
    assert [change["visit_number"] for change in changes] == list(range(1, len(time_points.split()) + 1))
    assert [change["days_since_first"] for change in changes[1:]] == (days or [None] * len(changes))[1:]


@pytest.mark.parametrize(
    "time_points",
    [
        *("01-02-2024 02-01-2024", "baseline 2024-01-31", "visit2 week6", "postop tp1", "week4 week04", "left right"),
        *("fu1", "1/2/24 2/1/24", "-7 0 30", "day_-7 day3", "1.5years 2years", "preop_day3 postop_day1"),
        *("postop_week6 postRT_week4", "1year_6months 15months", "preop1 postop1 preop2"),
    ],
)
def test_an_order_that_is_in_doubt_gives_no_change(time_points):
    assert course(time_points.split()) == []


def test_a_change_is_since_the_visit_before_and_needs_both_volumes():
    changes = course(["v1", "v2", "v3", "v4", "v5", "v6"], ["0", 40, "30.0", "", 12, 18])
    assert [change.get("wt_ml_change") for change in changes] == [None, 40, -10, None, None, 6]
    assert [change.get("wt_percent_change") for change in changes] == [None, None, -25, None, None, 50]


@pytest.mark.parametrize(
    "expected",
    [
        {"p7_baseline": "baseline", "p7_week-12": "week-12", "p8": ""},
        {"sub-01_ses-1": "ses-1", "sub-01_ses-2": "ses-2"},
        {"BraTS-GLI-00005-100": "100", "BraTS-GLI-00005-101": "101"},
        dict.fromkeys(["bern_1", "bern_2", "ulm_1", "ulm_2", "graz_1", "graz_2"], ""),
    ],
)
def test_a_cases_name_gives_its_time_point(expected):
    patients = infer_patients([((), case) for case in expected], list(expected))
    found = {
        case: visit_cells(CaseFiles(case, {}, patient=patient.name, patient_source=patient.source))["time_point"]
        for case, patient in zip(expected, patients, strict=True)
    }
    assert found == expected
