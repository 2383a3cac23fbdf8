"""Patients are judged by names alone, so these data sets are only listings."""

from collections import defaultdict
from unittest import mock

import pytest

from omtseg import storage
from omtseg.config.sequences import GLIOMA_SEQUENCES
from omtseg.data.find.discovery import find_cases
from omtseg.data.splits import make_splits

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
        *((pattern, 3) for pattern in ("case_{1}/", "{0}/case_{1}/", "site{2}/{1}/", "site{2}_{1}_", "{0}/p{1}/")),
        *((pattern, 3) for pattern in ("phantom-{2}-00{1}/", "BraTS2021_000{2}{1}/", "TCGA-0{2}-000{1}_")),
        *((pattern, 9) for pattern in ("{0}/{1}/", "{0}_{1}_", "{0}_preop_00{1}_", "{0}/2020-01-0{1}/p{2}{1}/")),
        ("{0}/baseline/x{2}{1}/", 3),
        ("case_2020_{2}0{1}/", 9),
        ("{0}_preop/x{2}{1}/", 9),
        ("glioma_2020010{1}_", 3),
    ],
)
def test_sites_and_studies_are_not_patients(pattern, count):
    prefixes = {pattern.format(site, number, at) for at, site in enumerate(["ucla", "mgh"]) for number in range(count)}
    assert_patients(*([prefix] for prefix in prefixes))
