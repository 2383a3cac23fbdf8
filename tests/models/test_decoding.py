import doctest

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from omtseg.config.schemes import GLIOMA, SCHEMES, build_task
from omtseg.models import phase
from omtseg.models.assembly import Network
from omtseg.models.decoding import labels_from_regions
from omtseg.models.phase import phases_of
from omtseg.models.transfer import transfer
from tests.tiny import tiny

FOUR = ("flair", "t1", "t1ce", "t2")


def decoded(task, probabilities):
    values = torch.tensor(probabilities, dtype=torch.float32).T
    return labels_from_regions(values, torch.ones(len(probabilities), dtype=torch.bool), task).tolist()


def test_the_example_of_phases_holds():
    assert doctest.testmod(phase) == (0, 2)


def test_nested_regions_decide_from_the_outside_in():
    probabilities = np.random.default_rng(0).random((500, 3))
    assert decoded(GLIOMA, probabilities) == np.cumprod(probabilities >= 0.5, axis=1).sum(axis=1).tolist()


def test_of_two_disjoint_regions_the_likelier_wins():
    rows = [(0.9, 0.1, 0.1, 0.6), (0.6, 0.9, 0.9, 0.7), (0.4, 0.9, 0.9, 0.4)]
    assert decoded(SCHEMES["brats2024"], rows) == [1, 4, 0]
    assert decoded(build_task("a", {"x": 1, "y": 7}), [(0.9, 0.3, 0.4), (0.9, 0.4, 0.3), (0.1, 0.9, 0.9)]) == [2, 1, 0]


def test_a_class_that_training_lacked_is_never_predicted():
    assert decoded(GLIOMA.limited_to(["oedema", "enhancing tumour"]), [(0.9, 0.9, 0.1), (0.9, 0.1, 0.9)]) == [3, 1]


@settings(derandomize=True, max_examples=80, deadline=None)
@given(
    st.integers(1, 6).flatmap(
        lambda n: st.tuples(st.just(n), st.lists(st.sets(st.integers(0, n - 1), min_size=1), max_size=5))
    )
)
def test_certain_regions_give_back_every_class_of_any_task(drawn):
    count, regions = drawn
    named = {f"r{number}": [f"c{kind}" for kind in held] for number, held in enumerate(regions)}
    task = build_task("a", {f"c{kind}": kind + 1 for kind in range(count)}, named)
    certain = [[index in task.indices(name) for name in task.region_names] for index in range(count + 1)]
    assert decoded(task, certain) == list(range(count + 1))


def main_phase(task, sequences, name, outputs="regions"):
    overrides = {"network.name": name, "network.outputs": outputs, "train.precision": "float32"}
    overrides["network.widths"] = [8, 16, 32]
    return phases_of(tiny(overrides).resolve(), task.with_sequences(sequences))[-1]


@pytest.mark.parametrize("outputs", ["regions", "separate"])
@pytest.mark.parametrize("name", ["resunet", "res-gated", "ddb", "segresnet", "dynunet"])
def test_a_network_started_on_another_task_computes_what_it_did(name, outputs):
    source = main_phase(GLIOMA, FOUR, name, outputs)
    task = build_task("a", {"x": 1, "y": 2}, {"new": ["x"], "ET": ["y"], "WT": ["x", "y"]})
    target = main_phase(task, ("t2", "adc", "t1", "flair", "t1ce"), name, outputs)
    old, new = Network(source).eval(), Network(target).eval()
    layers = transfer(old.state_dict(), source, new, target)
    image = torch.randn(1, 5, 16, 16, 16, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(
        new.probabilities(image)[:, [2, 1]], old.probabilities(image[:, [3, 2, 4, 0]])[:, [0, 2]], atol=1e-5, rtol=1e-4
    )
    assert {layer.rpartition(" for ")[2] for layer in layers} == {"adc", "new"}


def test_exclusive_classes_keep_their_weights_and_the_same_task_has_nothing_new():
    source, target = (main_phase(SCHEMES[name], FOUR, "resunet", "classes") for name in ("msd", "brats2024"))
    old, new = Network(source), Network(target)
    assert transfer(old.state_dict(), source, new, target) == ["head.weight for cavity", "head.bias for cavity"]
    assert torch.equal(new.parts[0].head.weight[:4], old.parts[0].head.weight)
    assert transfer(old.state_dict(), source, Network(source), source) == []
