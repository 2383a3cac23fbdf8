"""Patients are judged by names alone, so these data sets are only listings."""

import random
from collections import defaultdict
from unittest import mock

import pytest

from omtseg import storage
from omtseg.config.sequences import GLIOMA_SEQUENCES
from omtseg.data.find.discovery import find_cases
from omtseg.data.splits import Assignment, Splits, make_splits
from omtseg.errors import InputError

PEOPLE = ["p1", "p12", "p3"], ["smith", "jones", "o'neil"], ["0417", "0522", "1301"], ["GBM_017", "GBM_018", "GBM_101"]


def cases_by_prefix(prefixes):
    """The case of each path prefix, to which the sequences' names are added."""
    listing = {f"/data/{prefix}{sequence}.nii": 1 for prefix in prefixes for sequence in GLIOMA_SEQUENCES}
    with mock.patch.object(storage, "list_files", return_value=dict(sorted(listing.items()))):
        found = find_cases("/data")
    assert not found.problems and len(found.cases) == len(prefixes)
    return {files.scans["t2"].removeprefix("/data/").removesuffix("t2.nii"): files for files in found.cases}


def assert_patients(*expected):
    cases = cases_by_prefix([prefix for visits in expected for prefix in visits])
    by_patient = defaultdict(set)
    for prefix, files in cases.items():
        by_patient[files.patient].add(prefix)
    assert sorted(map(sorted, by_patient.values())) == sorted(map(sorted, expected))
    return cases


@pytest.mark.parametrize("people", PEOPLE)
@pytest.mark.parametrize(
    "visits",
    [
        "{0}/baseline/{0}_baseline_ {0}/followup/{0}_followup_",
        "{0}/baseline/acc{1}1_ {0}/odd/acc{1}2_",
        "site/{0}/a/ site/{0}/b/",
        "{0}/1/scan_ {0}/2/scan_",
        "{0}/MR_20200131/x{1}_ {0}/MR_20200630/y{1}_",
        "{0}/baseline_ {0}/week12_",
        "preop/{0}/ postop/{0}/",
        "train/{0}_pre_ test/{0}_post_",
        "{0}_ {0}_followup_ {0}_FU2_",
        "{0}_v1/ {0}_v2/",
        "{0}_tp1/first{1}_ {0}_tp2/other{1}_",
        "{0}_1_ {0}_2_",
        "{0}_ {0}-2_",
        "{0}_000_ {0}_001_",
        "{0}_2019_ {0}_2020_",
        "{0}_3Jan2020_ {0}_March_2020_",
        "{0}_2020-01-31_ {0}_30.06.2020_",
        "20200131_{0}_ 20200630_{0}_",
        "{0}_3months_ {0}_Timepoint_2_",
    ],
)
def test_visits_are_one_patient(people, visits):
    expected = [visits.format(person, "xyz"[at]).split() for at, person in enumerate(people)]
    cases = assert_patients(*expected)
    validation = make_splits(list(cases.values()), {}).validation()
    assert {len({cases[prefix].name in validation for prefix in visits}) for visits in expected} == {1}


@pytest.mark.parametrize("pattern", ["{0}/{1}/", "{0}_{1}_"])
def test_one_patient_may_have_many_visits(pattern):
    visits = {"smith": 12, "jones": 2, "lee": 1}
    assert_patients(*([pattern.format(name, visit) for visit in range(count)] for name, count in visits.items()))


def test_visits_of_public_releases():
    assert_patients(
        ["UPENN-GBM-00001_11/UPENN-GBM-00001_11_", "UPENN-GBM-00001_21/UPENN-GBM-00001_21_"],
        ["UPENN-GBM-00002_11/UPENN-GBM-00002_11_"],
        ["UCSF-PDGM-0433_", "UCSF-PDGM-0433_FU007d_", "UCSF-PDGM-0315_"],
        ["UCSF-PDGM-0434_"],
        ["TCGA-02-0006/TCGA-02-0006_1996.08.23_", "TCGA-02-0006/TCGA-02-0006_1997.01.02_"],
        ["TCGA-02-0009/TCGA-02-0009_1997.06.14_"],
        ["Imaging/Patient-001/week-000-1/", "Imaging/Patient-001/week-000-2/", "Imaging/Patient-001/week-044/"],
        ["Imaging/Patient-002/week-000/"],
        ["AAAC_0/2008.03.30/AAAC_0_2008.03.30_brain_", "AAAC_0/2008.12.17/AAAC_0_2008.12.17_brain_"],
        ["AAAD_1/2008.03.30/AAAD_1_2008.03.30_brain_"],
        ["100101A/100101A_", "100101B/100101B_"],
        ["100102A/100102A_"],
        ["BraTS-GLI-00002-000-", "BraTS-GLI-00002-001-"],
    )


@pytest.mark.parametrize(
    "pattern, count",
    [
        *((pattern, 3) for pattern in ("case_{1}/", "site_{0}/case_{1}/", "site{2}/{1}/", "site{2}_{1}_")),
        *((pattern, 3) for pattern in ("phantom-{2}-00{1}/", "BraTS2021_000{2}{1}/", "TCGA-0{2}-000{1}_")),
        *((pattern, 9) for pattern in ("{0}/{2}{1}/", "{0}_{1}_", "{0}_preop_00{1}_", "{0}/2020-01-0{1}/p{2}{1}/")),
        ("{0}/baseline/x{2}{1}/", 3),
        ("case_2020_{2}0{1}/", 9),
        ("{0}_preop/x{2}{1}/", 9),
        ("glioma_2020010{1}_", 3),
    ],
)
def test_sites_and_studies_are_not_patients(pattern, count):
    prefixes = {pattern.format(site, number, at) for at, site in enumerate(["ucla", "mgh"]) for number in range(count)}
    assert_patients(*([prefix] for prefix in prefixes))


VISITS = [
    names.split()
    for names in (
        "M0 M3 M6", "d0 d90", "w0 w12", "screening cycle2 EOT", "early late", "test retest", "scan1 scan2", "MRI1 MRI2",
        "run-1 run-2", "2019 2020", "initial 6mo", "V0 V1 V2", "A B", "baseline followup", "vorher nachher",
    )
]  # fmt: skip
LAYOUTS = ["{id}/{visit}/", "{id}_{visit}/{id}_{visit}_", "{visit}/{id}/", "{id}-{visit}_", "all/{visit}/{id}/{id}_"]
SITE_THEN_NUMBER = [
    "Subject_01_{:03d}", "sub-01-{:03d}", "PT-001-{:03d}", "ID_2021_{:02d}", "case_19_{:03d}", "UKER_T{:02d}",
    "Patient_1_{:02d}", "Subject_01_02_{:03d}",
]  # fmt: skip
IDS = ["GBM{:03d}", "{:03d}", "GBM{:02d}", "P{}", "EGD-{:04d}", *SITE_THEN_NUMBER]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("visits", VISITS, ids="-".join)
def test_a_numbered_stem_that_recurs_is_one_patient(layout, visits):
    for count in (3, 14):
        ids = [f"GBM{number + 1:03d}" for number in range(count)]
        assert_patients(*([layout.format(id=one, visit=visit) for visit in visits] for one in ids))


@pytest.mark.parametrize("count", [5, 9, 45])
@pytest.mark.parametrize("pattern", [*IDS, "T{:02d}", "2021_{:03d}", "P01/GBM{:03d}", "PT01_A{:03d}", "1.2.840.{}"])
def test_a_shared_start_does_not_make_one_patient(pattern, count):
    assert_patients(*([pattern.format(number + 1) + "/"] for number in range(count)))


@pytest.mark.parametrize(
    "pattern, sizes",
    [
        ("Subject_{:02d}_{:03d}", [30, 30, 30]),
        ("Subject_{:02d}_{:03d}", [20, 20, 3, 2, 2]),
        ("PT-{:03d}-{:03d}", [9, 15]),
        ("ID_202{}_{:02d}", [6, 7]),
        ("S{:02d}_{:02d}", [10] * 12),
        ("UK{}_T{:02d}", [20, 12]),
    ],
)
@pytest.mark.parametrize("visits", [["/"], ["_pre/", "_post/"], ["_M0/", "_M3/"], ["/early/", "/late/"]])
def test_sites_number_their_patients(pattern, sizes, visits):
    ids = [pattern.format(site + 1, number + 1) for site, size in enumerate(sizes) for number in range(size)]
    assert_patients(*([one + visit for visit in visits] for one in ids))


@pytest.mark.parametrize(
    "pattern, count, visits",
    [
        ("P{:03d}_{}_", 3, 10),
        ("P{}_V{:02d}_", 3, 15),
        ("P{}_T{:02d}_", 3, 6),
        ("T{:02d}/M{}/", 20, 2),
        ("M{1}_GBM{0:03d}/", 5, 3),
        ("P{:02d}_{:02d}_", 24, 10),
    ],
)
def test_numbered_patients_may_have_many_numbered_visits(pattern, count, visits):
    assert_patients(*([pattern.format(number, visit) for visit in range(visits)] for number in range(count)))


@pytest.mark.parametrize("visit, count", [("M{}", 4), ("{:02d}", 4), ("scan{:03d}", 3), ("V{:02d}", 6), ("d{:03d}", 2)])
def test_numbered_visits_below_a_name_are_not_patients(visit, count):
    assert_patients(*([f"{name}/{visit.format(number)}/" for number in range(count)] for name in ("ann", "bob", "cy")))


@pytest.mark.parametrize("visits", [("_01", "_02"), ("_001", "_002"), ("", "_redo"), ("_M0", "_M3", "_M6")])
def test_only_one_patient_came_back(visits):
    assert_patients([f"P003{visit}/" for visit in visits], *([f"P00{number}{visits[0]}/"] for number in (1, 2)))
    if visits[0][1:].isdigit():
        assert_patients([f"P003{visit}/" for visit in visits], ["P001/"], ["P002/"])


def random_study(seed):
    """Each patient's prefixes. Two patients came to every visit, and the others missed any."""
    draw = random.Random(seed)
    pattern, layout, visits = draw.choice(IDS), draw.choice(LAYOUTS), draw.choice(VISITS)
    study = []
    for at, number in enumerate(draw.sample(range(1, 99), draw.randint(6, 25))):
        attended = visits if at < 2 else draw.sample(visits, draw.randint(1, len(visits)))
        study.append([layout.format(id=pattern.format(number), visit=visit) for visit in attended])
    return study


def test_random_studies_with_missed_visits():
    for seed in range(150):
        assert_patients(*random_study(seed))


@pytest.mark.parametrize("pattern", SITE_THEN_NUMBER)
def test_a_stored_split_of_distinct_patients_is_unchanged(pattern):
    names = [pattern.format(number) for number in range(1, 10)]
    entries = [
        Assignment(case=name, patient=name, fingerprint=None, part="train" if at % 3 else "validation")
        for at, name in enumerate(names)
    ]
    stored = Splits(folds=0, patient_source="case name", assignments=entries)
    cases = cases_by_prefix([f"{name}/{name}_" for name in names])
    assert make_splits(list(cases.values()), {}, earlier=stored) == stored


def test_a_split_that_fails_on_a_guess_says_so():
    cases = cases_by_prefix([f"GBM00{number}_{visit}/" for number in (1, 2) for visit in ("M0", "M3")])
    with pytest.raises(InputError, match=r"No patient is left.*guessed.*GBM001_M0 and GBM001_M3.*manifest"):
        make_splits(list(cases.values()), {}, folds=3)


def test_a_few_stems_with_dozens_of_unnamed_visits_are_sites():
    assert_patients(*([f"PT0{site}_A{site}{number:02d}/"] for site in (1, 2, 3) for number in range(30)))


def test_a_patients_number_may_look_like_a_year():
    assert_patients(*([f"GBM{number}_{visit}/" for visit in ("M0", "M3")] for number in range(1895, 1905)))
