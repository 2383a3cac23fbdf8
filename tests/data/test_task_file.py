"""Where a task comes from: a scheme's name, a label file, or a dataset.json."""

import json

import pytest

from omtseg.config.schemes import SCHEMES, build_task, first_release_task, pooled
from omtseg.data.find.descriptions.dataset_json import describe_labels, parse_dataset_json
from omtseg.data.find.descriptions.task_file import task_named
from omtseg.errors import InputError

BRATS_REGIONS = "regions: {ET: enhancing, TC: [necrosis, enhancing], WT: [edema, necrosis, enhancing]}\n"


def read(tmp_path, text, name="labels.yaml"):
    (tmp_path / name).write_text(text)
    return task_named(str(tmp_path / name))


def described(labels, **more):
    return parse_dataset_json({"labels": labels, **more}, "dataset.json")


def values_by_region(task):
    values = {kind.name: kind.values for kind in task.classes}
    return {region.name: {value for name in region.classes for value in values[name]} for region in task.regions}


def test_a_label_file_with_every_key(tmp_path):
    task = read(
        tmp_path,
        "name: mets\nsequences: [T1c, ADC]\nbackground: [9]\nmagnify: Core\n"
        'classes:\n  rim: {value: [7, 300], colour: "#ff8000"}\n  centre: 1\n  edema: 2\n'
        "regions:\n  all: [rim, centre, oedema]\n  core: [7, 1]\n",
    )
    assert (task.name, task.sequences, task.magnified) == ("mets", ("t1ce", "adc"), "core")
    assert task.index_of_value == {0: 0, 9: 0, 7: 1, 300: 1, 1: 2, 2: 3}
    assert task.classes[0].colour == (255, 128, 0)
    assert values_by_region(task) == {"all": {1, 2, 7, 300}, "core": {1, 7, 300}, "centre": {1}}


@pytest.mark.parametrize(
    "text, name",
    [
        ("classes: {1: core, 2: oedema}", "a.yaml"),
        ("\ufeffClasses:\r\n  background: 0\r\n  core: '1'\r\n  oedema: [2.0]\r\n", "a.yml"),
        ("classes: {1: {name: core}, oedema: {values: 2}}\nregions:\n", "a.txt"),
        ('{\n\t"classes": {"core": 1, "oedema": 2}\n}', "a.json"),
        ('{"labels": {"background": 0, "core": 1, "oedema": 2}, "numTraining": 3}', "dataset.json"),
    ],
)
def test_spellings_of_one_task(tmp_path, text, name):
    assert read(tmp_path, text, name) == build_task("custom", {"core": 1, "oedema": 2})


def test_a_file_that_describes_a_built_in_scheme_is_that_scheme(tmp_path):
    text = "classes: {necrosis: 1, edema: 2, enhancing: %d}\n" + BRATS_REGIONS
    assert read(tmp_path, "name: mine\n" + text % 4) == SCHEMES["brats2021"]
    other = read(tmp_path, text % 5)
    assert (other.name, other.written_values) == ("custom", (0, 2, 1, 5))
    assert pooled([other, SCHEMES["msd"]]) == SCHEMES["brats2023"]


@pytest.mark.parametrize(
    "text, cause",
    [
        ("", "`classes` must give"),
        ("classes: [core, oedema]", "`classes` must give"),
        ("clases: {core: 1}", "Did you mean classes?"),
        ("classes: {core: 0}", "always the background"),
        ("classes: {core: 1.5}", "core has the value 1.5"),
        ("classes: {core: 65536}", "up to 65,535"),
        ("classes: {core: yes}", "core has the value True"),
        ("classes:\n  core:", "core has no value"),
        ("classes: {1: no}", "a word in quotes"),
        ("classes: {a: 1, b: 1}", "value 1 is listed twice"),
        ("classes: {a: 1}\nbackground: 1", "value 1 is listed twice"),
        ("classes:\n  a:\n    value: 1\n    colour: #ff0000", "in quotes"),
        ("classes: {core: 1}\nregions: {WT: [cor]}", "Did you mean core?"),
        ("classes: {core: 1}\nregions: {WT: []}", "holds no class"),
        ("classes: {core: 1}\nregions: [WT]", "`regions` must give"),
        ("classes: {core: 1}\nmagnify: TC", "not among the regions"),
        ("classes: {core: 1}\nsequences: flair t1ce", "must be a list"),
        ("classes: {core: 1}\nsequences: [t1c, T1Gd]", "t1ce is listed twice"),
        ("classes: {core: 1}\nname: BraTS2023", "belongs to a built-in scheme"),
        ("classes: {core: 1}\nname: my tumours", "as in my-tumours"),
        (f"classes: {{core: 1}}\nname: {'x' * 41}", "up to 40"),
        (json.dumps({"classes": {f"c{value}": value for value in range(1, 34)}}), "33 classes"),
    ],
)
def test_mistakes_name_the_file_and_the_cause(tmp_path, text, cause):
    with pytest.raises(InputError) as error:
        read(tmp_path, text)
    assert "labels.yaml" in str(error.value) and cause in str(error.value)


def test_names_and_tasks():
    assert task_named("BraTS2024") is SCHEMES["brats2024"]
    for task in (first_release_task("brats2024-ped", ["flair"]), SCHEMES["brats2024"].limited_to(["oedema"])):
        assert task_named(task) is task
    for labels, cause in (
        ("binray", "Did you mean binary?"),
        ("absent.yaml", "absent.yaml does not exist"),
        (build_task("msd", {"oedema": 2}), "built-in scheme"),
    ):
        with pytest.raises(InputError, match=cause):
            task_named(labels)


@pytest.mark.parametrize("name", SCHEMES)
def test_each_schemes_description_is_read_as_that_scheme(name):
    assert described(**describe_labels(SCHEMES[name])).scheme == SCHEMES[name]


@pytest.mark.parametrize(
    "labels, scheme",
    [
        ({"background": 0, "NCR": 1, "ED": 2, "empty": 3, "ET": 4}, "brats2021"),
        ({"background": 0, "NETC": 1, "SNFH": 2, "ET": 3, "RC": 4}, "brats2024"),
        ({"whole tumor": [1, 2, 3], "tumor core": [1, 3], "enhancing tumor": 3, "resection cavity": 4}, "brats2024"),
        ({"WT": [1, 2, 3, 4], "TC": [1, 2, 3], "ET": [1]}, "brats2024-ped"),
        ({"WT": [1, 2, 3, 4], "TC": [1, 2, 3], "ET": 1, "NET": 2, "CC": 3, "ED": 4}, "brats2024-ped"),
    ],
)
def test_brats_shaped_descriptions(labels, scheme):
    assert described(labels).scheme == SCHEMES[scheme]


@pytest.mark.parametrize(
    "labels, expected",
    [
        ({"0": "background", "1": "lesion", "7": "ring"}, {"WT": {1, 7}, "lesion": {1}, "ring": {7}}),
        ({"background": 0, "tumour core": 1}, {"tumour core": {1}}),
        ({"background": 0, "enhancing": 3}, {"enhancing": {3}}),
        (
            {"edema": 1, "necrosis": 2, "enhancing": 3, "cavity": 4},
            {"WT": {1, 2, 3}, "TC": {2, 3}, "ET": {3}, "RC": {4}},
        ),
        ({"left": [1, 2], "right": [2, 3]}, {"left": {1, 2}, "right": {2, 3}}),
    ],
)
def test_other_descriptions(labels, expected):
    task = described(labels, name="msd").scheme
    assert (task.name, values_by_region(task)) == ("custom", expected)


def test_regions_are_written_with_the_values_of_their_class_order():
    task = described({"background": 0, "organ": [1, 2, 3], "mass": [2, 3]}, regions_class_order=[1, 3]).scheme
    assert (task.class_names, task.written_values) == (("rest of organ", "mass"), (0, 1, 3))
    assert task.index_of_value == {0: 0, 1: 1, 2: 2, 3: 2}


def test_an_ignore_label_is_refused_and_leaves_the_channels_usable():
    description = described({"background": 0, "lesion": 1, "ignore": 2}, channel_names={"0": "MRI", "1": "MRI"})
    assert description.scheme is None and "ignore label" in description.labels_problem
    assert description.channels == ("mri_0", "mri_1")
