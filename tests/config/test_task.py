import doctest
import json
import re
from pathlib import Path

import pytest
from pydantic import BaseModel

from omtseg.config import schemes, sequences, task
from omtseg.config.schemes import SCHEMES, build_task, pooled
from omtseg.config.settings import Schedule, Settings
from omtseg.errors import InputError


@pytest.mark.parametrize("module", [task, schemes, sequences])
def test_the_examples_hold(module):
    failed, tried = doctest.testmod(module)
    assert tried and not failed


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("brats2021", {"WT": {1, 2, 4}, "TC": {1, 4}, "ET": {4}}),
        ("brats2023", {"WT": {1, 2, 3}, "TC": {1, 3}, "ET": {3}}),
        ("brats2024", {"WT": {1, 2, 3}, "TC": {1, 3}, "ET": {3}, "RC": {4}}),
        ("brats2024-ped", {"WT": {1, 2, 3, 4}, "TC": {1, 2, 3}, "ET": {1}, "CC": {3}}),
        ("msd", {"WT": {1, 2, 3}, "TC": {2, 3}, "ET": {3}}),
        ("hd-glio", {"WT": {1, 2}, "ET": {2}}),
    ],
)
def test_each_schemes_regions_hold_the_values_that_its_release_gives(name, values):
    scheme = SCHEMES[name]
    assert {
        region: {scheme.written_values[i] for i in scheme.indices(region)} for region in scheme.region_names
    } == values


@pytest.mark.parametrize(
    ("names", "regions"),
    [
        (("brats2021", "msd"), ("WT", "TC", "ET")),
        (("brats2021", "brats2024"), ("WT", "TC", "ET", "RC")),
        (("brats2024-ped", "brats2024", "brats2023"), ("WT", "TC", "ET", "CC", "RC")),
    ],
)
def test_pooled_releases_lose_no_class(names, regions):
    joint = pooled(SCHEMES[name] for name in names)
    assert joint.region_names == regions
    for scheme in map(SCHEMES.get, names):
        assert [joint.class_names[index - 1] for index in scheme.indices_in(joint)[1:]] == list(scheme.class_names)


def test_other_tasks_pool_only_if_they_differ_in_values_alone():
    assert pooled([build_task("a", {"x": 1, "y": 2}), build_task("b", {"y": 5, "x": 9})]).name == "a"
    with pytest.raises(InputError, match="different tasks"):
        pooled([SCHEMES["binary"], SCHEMES["brats2021"]])


def test_a_class_that_the_regions_cannot_tell_apart_gets_its_own():
    built = build_task("a", {"x": 1, "y": 2, "z": 3}, {"both": ["x", "y"]})
    assert {name: built.indices(name) for name in built.region_names} == {"both": (1, 2), "y": (2,), "z": (3,)}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (({"x": 1, "y": 1},), "value 1 is listed twice"),
        (({"edema": 1, "Oedema": 2},), "class oedema is listed twice"),
        (({"x": 1}, {"r": ["y"]}), "holds y"),
        (({"x": 70_000},), "65535"),
    ],
)
def test_a_task_that_contradicts_itself_is_refused(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        build_task("a", *arguments)


def documented_rows():
    """What docs/settings.md must say of each setting. `*.` stands for `train.` and `net0.`."""
    for name, section in Settings.model_fields.items():
        inner = type(section.default).model_fields if isinstance(section.default, BaseModel) else {None: section}
        for key, field in inner.items():
            prefix = "*" if key in Schedule.model_fields else name
            default = "unset" if field.default is None else f"`{json.dumps(field.default).replace(chr(34), '')}`"
            assert field.description, (name, key)
            yield f"| `{prefix}{f'.{key}' if key else ''}` | {default} | {field.description} |"


def test_the_page_of_settings_gives_each_one_as_the_code_does():
    page = (Path(__file__).parents[2] / "docs/settings.md").read_text()
    rows = re.findall(r"^\| `[\w.*]+` \| .* \| .* \|$", page, re.MULTILINE)
    assert sorted(rows) == sorted(set(documented_rows()))


@pytest.mark.parametrize(
    ("classes", "other", "shared"),
    [
        (["cavity"], "brats2024", {"cavity": "RC"}),
        (["cavity"], "brats2023", {}),
        (["ET"], "brats2023", {"ET": "ET"}),
        (["enhancing", "necrosis"], "brats2023", {"WT": "TC", "enhancing": "ET"}),
        (["lesion"], "brats2023", {"lesion": "WT"}),
        (["cavity"], "binary", {"cavity": "WT"}),
    ],
)
def test_regions_are_matched_by_their_tissues_before_their_names(classes, other, shared):
    mine = build_task("mine", {name: value for value, name in enumerate(classes, 1)})
    assert mine.shared_regions(SCHEMES[other]) == shared
    assert SCHEMES[other].shared_regions(mine) == {theirs: own for own, theirs in shared.items()}


@pytest.mark.parametrize("whole", [SCHEMES["brats2024"], build_task("mine", {"oedema": 1, "x": 2, "y": 3})])
def test_pooling_restores_the_classes_that_a_model_lacked(whole):
    limited = whole.limited_to(["oedema"])
    assert pooled([limited, whole]) == pooled([whole, limited]) == whole
    assert not pooled([limited]).absent


def test_a_task_has_up_to_32_classes():
    assert len(build_task("many", {f"c{value}": value for value in range(1, 33)}).regions) == 33
    with pytest.raises(ValueError, match="up to 32 classes"):
        build_task("many", {f"c{value}": value for value in range(1, 34)})
