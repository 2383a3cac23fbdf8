from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

from omtseg.config.sequences import GLIOMA_SEQUENCES
from omtseg.data.find.discovery import find_cases
from omtseg.data.phantoms import make_phantom, write_phantom
from omtseg.data.survey import CaseSummary, find_duplicates, survey_case
from tests.data.cases import labels, only_files, phantom, write_case
from tests.real_data import DATA, needs_real_data


def survey(data, **options):
    return [survey_case(files) for files in find_cases(str(data), **options).cases]


def test_a_summary_has_the_volumes(tmp_path):
    write_case(tmp_path)
    (summary,) = survey(tmp_path)
    voxel_ml = 5 * 5.5 * 5.25 / 1000
    assert (summary.shape, summary.scheme, summary.problems) == ((30, 34, 28), "brats2021", [])
    assert summary.brain_ml == pytest.approx(np.count_nonzero(phantom().image[0]) * voxel_ml)
    assert summary.region_ml["ET"] == pytest.approx((phantom().labels == 3).sum() * voxel_ml)
    assert CaseSummary.model_validate_json(summary.model_dump_json()) == summary
    assert survey_case(only_files(tmp_path), ("t2", "flair")).fingerprint == summary.fingerprint


def test_copies_are_found_by_content_and_faults_are_reported(tmp_path):
    write_case(tmp_path, "original")
    padded = np.pad(phantom().image, [(0, 0), (1, 0), (3, 2), (0, 5)]).astype(np.int16)
    write_case(tmp_path, "copy", seg=None, **dict(zip(GLIOMA_SEQUENCES, padded, strict=True)))
    write_case(tmp_path, "other", seed=1, seg=None)
    for name in ("broken", "broken too"):
        Path(write_case(tmp_path, name)["t2"]).write_bytes(b"")
    summaries = survey(tmp_path)
    assert find_duplicates(summaries) == [["copy", "original"]]
    assert [summary.name for summary in summaries if summary.problems] == ["broken", "broken too"]


@pytest.mark.parametrize("kind", [{}, {"tumour": False}, {"enhancing": False}])
@pytest.mark.parametrize("shape, voxel_mm", [((48, 56, 48), 3), ((24, 28, 24), 6), ((32, 32, 32), 4)])
def test_phantoms_raise_no_alarm(tmp_path, kind, shape, voxel_mm):
    for seed in range(3):
        write_phantom(str(tmp_path / str(seed)), make_phantom(seed, shape, (voxel_mm,) * 3, **kind))
    for summary in survey(tmp_path):
        assert summary.problems == summary.review_reasons == []
        assert (summary.region_ml["WT"] > 0, summary.region_ml["ET"] > 0) == (kind.get("tumour", True), not kind)


def test_a_summary_holds_the_reasons_of_the_scans_and_then_of_the_label(tmp_path):
    write_case(tmp_path, t2=phantom().image[3] * (np.arange(28) < 20), seg=labels()[:, ::-1])
    (refused,), (trusted,) = survey(tmp_path), survey(tmp_path, trust=True)
    assert "the label does not fit the scans" in refused.problems[0] and trusted.problems == []
    assert [reason[:14] for reason in trusted.review_reasons] == ["t2 covers only", "the label does"]
    assert refused.review_reasons == trusted.review_reasons[:1]


def test_a_phantom_is_one_brain_with_a_gliomas_contrast():
    made = make_phantom(5)
    flair, t1, t1ce, _ = (
        [channel[(made.labels == level) & (channel > 0)].mean() for level in range(4)] for channel in made.image
    )
    assert flair[1] > 1.4 * flair[0] and t1ce[3] > 1.4 * t1ce[0] > t1ce[2] and t1[3] < t1[0]
    assert ndimage.label(made.image[0] > 0)[1] == 1
    assert np.array_equal(made.image, make_phantom(5).image)


@needs_real_data
def test_no_false_alarm_or_false_duplicate_on_the_real_cases():
    summaries = survey(DATA / "glioma-2mm") + survey(DATA / "glioma-1mm")
    assert len(summaries) == 114
    assert sum(bool(summary.review_reasons) for summary in summaries) <= 0.05 * len(summaries)
    assert [problem for summary in summaries for problem in summary.problems] == []
    assert find_duplicates(summaries) == []


@needs_real_data
def test_real_numbered_channels_need_the_order_and_the_scheme():
    folder = DATA / "layouts/numbered-channels"
    assert "--channels" in find_cases(str(folder)).problems[0].message
    assert "--labels" in survey(folder, channels=GLIOMA_SEQUENCES)[0].problems[0]
    assert survey(folder, channels=GLIOMA_SEQUENCES, labels="msd")[0].problems == []
    assert "contradicts" in survey(folder, channels=GLIOMA_SEQUENCES, labels="brats2023")[0].problems[0]
    assert "--channels" in survey(folder, channels="t1,t1ce,t2,flair", labels="msd")[0].problems[0]


@needs_real_data
def test_real_scans_are_read_though_their_label_is_refused():
    (summary,) = survey(DATA / "layouts" / "folder-per-modality")
    assert summary.brain_ml and "fits no label scheme" in summary.problems[0]


@needs_real_data
@pytest.mark.parametrize("layout", ["not-coregistered", "with-skull"])
def test_real_raw_scans_are_read(layout):
    (summary,) = survey(DATA / "layouts" / layout)
    assert not summary.problems and 1100 < summary.brain_ml < 1700
    assert not any("registration" in reason for reason in summary.review_reasons)
