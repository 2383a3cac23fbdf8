import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omtseg.data.find.discovery import CaseFiles
from omtseg.data.splits import Assignment, Splits, make_splits
from omtseg.errors import InputError


def case(name, patient="", split=None):
    return CaseFiles(name, {}, patient=patient, split=split)


def cohort(count, start=0):
    return [case(f"p{index}") for index in range(start, count)]


def parts(splits):
    return {entry.case: entry.part for entry in splits.assignments if entry.present}


def test_shares_follow_the_fractions_and_the_seed():
    splits = make_splits(cohort(2000), {}, validation_fraction=0.2, test_fraction=0.1)
    assert len(splits.validation()) == pytest.approx(400, abs=55)
    assert len(splits.test) == pytest.approx(200, abs=40)
    assert splits.test != make_splits(cohort(2000), {}, validation_fraction=0.2, test_fraction=0.1, seed=1).test
    assert Splits.model_validate_json(splits.model_dump_json()) == splits


def test_adding_cases_to_a_single_split_moves_nobody_even_without_a_record():
    few, many = (parts(make_splits(cohort(count), {}, test_fraction=0.2)) for count in (60, 90))
    assert few.items() <= many.items()


def fold_sizes(splits):
    return sorted(len(splits.validation(fold)) for fold in range(splits.folds))


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.integers(1, 4), min_size=12, max_size=40), st.integers(2, 5), st.integers(0, 9))
def test_folds_differ_by_at_most_one_patient_also_after_cases_are_added(visits, folds, seed):
    cases = [case(f"p{patient}-{visit}", f"p{patient}") for patient, n in enumerate(visits) for visit in range(n)]
    first = make_splits(cases, {}, test_fraction=0.1, folds=folds, seed=seed)
    assert fold_sizes(first)[-1] - fold_sizes(first)[0] <= max(visits)
    second = make_splits(cases + cohort(130, start=100), {}, test_fraction=0.1, folds=folds, seed=seed, earlier=first)
    assert parts(first).items() <= parts(second).items()
    assert fold_sizes(second)[-1] - fold_sizes(second)[0] <= 1


def test_a_run_keeps_uneven_folds_and_new_patients_fill_the_small_ones():
    stored = [Assignment(case=f"p{at}", patient=f"p{at}", fingerprint=None, part=at // 6) for at in range(7)]
    earlier = Splits(folds=2, patient_source="case name", assignments=stored)
    assert make_splits(cohort(7), {}, folds=2, earlier=earlier) == earlier
    assert fold_sizes(make_splits(cohort(11), {}, folds=2, earlier=earlier)) == [5, 6]


@pytest.mark.parametrize("seed", range(12))
def test_four_cases_fill_every_part(seed):
    single = make_splits(cohort(4), {}, validation_fraction=0.1, test_fraction=0.1, seed=seed)
    assert single.train() and single.validation() and single.test
    crossed = make_splits(cohort(4), {}, folds=4, seed=seed)
    assert [(len(crossed.train(fold)), len(crossed.validation(fold))) for fold in range(4)] == [(3, 1)] * 4
    assert len(make_splits(cohort(4), {}, validation_fraction=0, seed=seed).train()) == 4


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 12), st.integers(0, 40)), max_size=25), st.sampled_from([0, 3]), st.integers(0, 9)
)
def test_no_patient_or_scan_straddles(extra, folds, seed):
    cases = cohort(5) + [case(f"c{at}", f"q{patient}") for at, (patient, _) in enumerate(extra)]
    scans = {f"c{at}": f"scan{scan}" for at, (_, scan) in enumerate(extra)}
    splits = make_splits(cases, scans, test_fraction=0.2, folds=folds, seed=seed)
    assert splits == make_splits(cases[::-1], scans, test_fraction=0.2, folds=folds, seed=seed)
    for identity in (
        {files.name: files.patient for files in cases},
        {files.name: files.name for files in cases} | scans,
    ):
        for fold in range(folds) if folds else [None]:
            lists = splits.train(fold), splits.validation(fold), splits.test
            assert sorted(name for names in lists for name in names) == sorted(identity)
            assert sum(len({identity[name] for name in names}) for names in lists) == len(set(identity.values()))


def test_earlier_parts_outlive_new_seeds_absence_and_renaming():
    first = make_splits(cohort(4), {f"p{index}": f"scan{index}" for index in range(4)}, test_fraction=0.05)
    second = make_splits(cohort(40, start=4), {}, test_fraction=0.05, seed=1, earlier=first)
    assert not parts(second).keys() & parts(first).keys()
    renamed = [case(f"new{index}") for index in range(4)]
    third = make_splits(
        renamed + cohort(40), {f"new{index}": f"scan{index}" for index in range(4)}, seed=2, earlier=second
    )
    assert (parts(first) | parts(second)).items() <= parts(third).items()
    assert all(parts(third)[f"new{index}"] == parts(first)[f"p{index}"] for index in range(4))


def test_new_data_that_joins_two_parts_is_refused():
    first = make_splits(cohort(4), {f"p{index}": f"scan-p{index}" for index in range(4)})
    trained, validated = first.train()[0], first.validation()[0]
    with pytest.raises(InputError, match=f"two parts.*{validated} was in validation"):
        make_splits([*cohort(4), case("link", trained)], {"link": f"scan-{validated}"}, earlier=first)


def stored_by_case(parts_by_name):
    """A split in which each case was its own patient."""
    entries = [Assignment(case=name, patient=name, fingerprint=name, part=part) for name, part in parts_by_name.items()]
    return Splits(folds=0, patient_source="case name", assignments=entries)


@pytest.mark.parametrize("fingerprinted", [True, False])
@pytest.mark.parametrize("seed", range(4))
def test_a_stored_split_without_a_leak_is_kept_when_visits_are_recognised(seed, fingerprinted):
    before = {"a_pre": "train", "a_post": "train", "b_pre": "validation", "b_post": "validation", "c_pre": "train"}
    cases = [case(name, name[0]) for name in [*before, "c_post"]]
    scans = {name: name for name in before} if fingerprinted else {}
    splits = make_splits(cases, scans, validation_fraction=0.5, seed=seed, earlier=stored_by_case(before))
    assert parts(splits) == before | {"c_post": "train"}


def test_a_stored_split_that_leaks_is_refused_with_the_remedy():
    before = {"a_pre": "train", "a_post": "validation", "b_pre": "train"}
    with pytest.raises(
        InputError, match=r"leaks.*a_pre is in train and a_post is in validation.*new RUN.*guessed.*manifest"
    ):
        make_splits([case(name, name[0]) for name in before], {}, earlier=stored_by_case(before))


def test_the_manifest_wins():
    wanted = {"a": "test", "b": "validation", "c": "validation", "d": "train"}
    assert (
        parts(make_splits([case(name, split=split) for name, split in wanted.items()], {}, test_fraction=0.5)) == wanted
    )
    drawn = make_splits([case("a", split="test"), case("b", split="train"), case("c", split="train")], {})
    assert (drawn.test, len(drawn.train()), len(drawn.validation())) == (["a"], 1, 1)
    with pytest.raises(InputError, match="manifest puts a in train; the manifest puts b in test"):
        make_splits([case("a", "p", "train"), case("b", "p", "test")], {})


def test_nnunet_folds_are_imported_unless_they_leak(tmp_path):
    path = tmp_path / "splits_final.json"
    path.write_text(
        json.dumps([{"train": ["c", "d"], "val": ["a", "b"]}, {"train": ["a", "b", "d"], "val": ["c", "x"]}])
    )
    splits = make_splits([case(name) for name in "abcd"], {}, imported=str(path))
    assert [(splits.train(fold), splits.validation(fold)) for fold in range(2)] == [
        (["c", "d"], ["a", "b"]),
        (["a", "b", "d"], ["c"]),
    ]
    with pytest.raises(InputError, match=r"a in fold 0.*c in fold 1"):
        make_splits([case("a", "p"), case("c", "p")], {}, imported=str(path))
    path.write_text("[1]")
    with pytest.raises(InputError, match="not a splits_final"):
        make_splits(cohort(4), {}, imported=str(path))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"folds": 5}, "No patient is left"),
        ({"folds": 1}, "at least 2"),
        ({"validation_fraction": 0.5, "test_fraction": 0.5}, "less than 1"),
    ],
)
def test_impossible_requests(options, message):
    with pytest.raises(InputError, match=message):
        make_splits(cohort(4), {}, **options)


@pytest.mark.parametrize("source, guessed", [("folder", True), ("manifest", False), ("BraTS id", False)])
@pytest.mark.parametrize("split", [None, "test"])
def test_a_refusal_blames_a_guess_only_where_there_was_one(source, guessed, split):
    cases = [
        CaseFiles(name, {}, patient="p", patient_source=source, split=part)
        for name, part in (("a", "train"), ("b", split))
    ]
    with pytest.raises(InputError) as refusal:
        make_splits(cases, {})
    assert ("guessed from their names that 2 cases, such as a and b" in str(refusal.value)) == guessed
