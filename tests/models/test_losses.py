"""Loss terms against values worked out by hand, and across processes."""

import math
import os
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from omtseg.config import layers
from omtseg.config.schemes import build_task
from omtseg.config.settings import Settings
from omtseg.errors import InputError
from omtseg.models.channels import Channels
from omtseg.models.losses import TERMS, Loss
from omtseg.models.phase import phases_of

NESTED = ((1, 2, 3), (2, 3), (3,))
WHOLE = Channels(("WT",), NESTED[:1])
REGIONS = Channels(("WT", "TC", "ET"), NESTED)
WHOLE_OR_NOT = Channels(("WT",), NESTED[:1], exclusive=True)
CLASSES = Channels(("oedema", "necrosis", "enhancing"), ((1,), (2,), (3,)), exclusive=True)
LAYOUTS = [WHOLE, REGIONS, WHOLE_OR_NOT, CLASSES]
EVERY_TERM = {name: 0.5 + index for index, name in enumerate(TERMS)}
ln = math.log


def value(term, logits, labels, channels, **options):
    return Loss({term: 1.0}, {term: options})(logits, labels, channels).item()


def indices(values):
    return torch.tensor(values, dtype=torch.uint8)


def random_batch(channels, seed=0, shape=(4, 5, 3, 2)):
    generator = torch.Generator().manual_seed(seed)
    logits = 3 * torch.randn(shape[0], channels, *shape[1:], generator=generator)
    return logits, torch.randint(0, 4, shape, dtype=torch.uint8, generator=generator)


# Two samples of two voxels: TP = 0.8 + 0.6, FP = 0.5 + 0.1, FN = 0.2 + 0.4. The second sample has no tumour.
WT_LOGITS = torch.tensor([[[0.8, 0.6]], [[0.5, 0.1]]]).logit()
WT_LABELS = indices([[3, 1], [0, 0]])


@pytest.mark.parametrize(
    ("term", "options", "expected"),
    [
        ("dice", {}, 1 - 3.8 / 5),
        ("dice", {"smooth": 1e-9}, 1 - 2.8 / 4),
        ("dice", {"per_case": 1}, 1 - (3.8 / 4.4 + 1 / 1.6) / 2),
        ("dice", {"per_case": 0.25}, 1 - 0.75 * 3.8 / 5 - 0.25 * (3.8 / 4.4 + 1 / 1.6) / 2),
        ("tversky", {"per_case": 1}, 1 - (1.9 / (1.9 + 0.7 * 0.6) + 0.5 / (0.5 + 0.3 * 0.6)) / 2),
        ("tversky", {"alpha": 1, "beta": 2}, 1 - 1.9 / 3.7),
        ("cross_entropy", {}, -ln(0.8 * 0.6 * 0.5 * 0.9) / 4),
        ("focal", {}, -(0.04 * ln(0.8) + 0.16 * ln(0.6) + 0.25 * ln(0.5) + 0.01 * ln(0.9)) / 4),
        (
            "focal",
            {"gamma": 1, "alpha": 0.25},
            -(0.25 * (0.2 * ln(0.8) + 0.4 * ln(0.6)) + 0.75 * (0.5 * ln(0.5) + 0.1 * ln(0.9))) / 4,
        ),
    ],
)
def test_whole_tumour_by_hand(term, options, expected):
    assert value(term, WT_LOGITS, WT_LABELS, WHOLE, **options) == pytest.approx(expected, rel=1e-5)
    two_classes = torch.cat([torch.zeros_like(WT_LOGITS), WT_LOGITS], 1)
    assert value(term, two_classes, WT_LABELS, WHOLE_OR_NOT, **options) == pytest.approx(expected, rel=1e-5)


def test_nested_regions_by_hand():
    # Classes 0, 1, 2 make WT two voxels, TC one and ET none.
    logits = torch.tensor([[[0.1, 0.9, 0.8], [0.2, 0.3, 0.5], [0.1, 0.1, 0.2]]]).logit()
    labels = indices([[0, 1, 2]])
    assert value("dice", logits, labels, REGIONS) == pytest.approx(1 - (4.4 / 4.8 + 2 / 3 + 1 / 1.4) / 3, rel=1e-5)
    weighted = (2 * (1.7 / 4 + 0.5) + 1) / (3.8 / 4 + 2 + 0.4 + 1)
    assert value("generalised_dice", logits, labels, REGIONS) == pytest.approx(1 - weighted, rel=1e-5)
    right = 0.9 * 0.9 * 0.8 * 0.8 * 0.7 * 0.5 * 0.9 * 0.9 * 0.8
    assert value("cross_entropy", logits, labels, REGIONS) == pytest.approx(-ln(right) / 9, rel=1e-5)


def test_exclusive_classes_by_hand():
    voxels = [[0.7, 0.1, 0.1, 0.1], [0.5, 0.3, 0.1, 0.1], [0.1, 0.1, 0.2, 0.6]]
    logits = torch.tensor(voxels).log().T.unsqueeze(0)
    labels = indices([[0, 0, 3]])
    assert value("dice", logits, labels, CLASSES) == pytest.approx(1 - (1 / 1.5 + 1 / 1.4 + 2.2 / 2.8) / 3, rel=1e-5)
    weighted = (2 * (1.2 / 4 + 0.6) + 1) / (3.3 / 4 + 0.5 + 0.4 + 1.8 + 1)
    assert value("generalised_dice", logits, labels, CLASSES) == pytest.approx(1 - weighted, rel=1e-5)
    assert value("cross_entropy", logits, labels, CLASSES) == pytest.approx(-ln(0.7 * 0.5 * 0.6) / 3, rel=1e-5)
    regions = torch.tensor([[[0.3, 0.5, 0.9], [0.2, 0.2, 0.8], [0.1, 0.1, 0.6]]])
    torch.testing.assert_close(CLASSES.region_probabilities(logits, NESTED), regions)


def test_region_probabilities_of_the_whole_tumour():
    expected = torch.tensor([[[0.8, 0.6]], [[0.5, 0.1]]])
    torch.testing.assert_close(WHOLE.region_probabilities(WT_LOGITS, NESTED[:1]), expected)
    two_classes = torch.cat([-WT_LOGITS, 0 * WT_LOGITS], 1)
    torch.testing.assert_close(WHOLE_OR_NOT.region_probabilities(two_classes, NESTED[:1]), expected)


@pytest.mark.parametrize("outputs", ["regions", "classes", "separate"])
def test_targets_and_probabilities_of_regions_that_are_not_nested(outputs):
    # The first two overlap, the second skips a class, and the third lies apart from both.
    regions = {"solid": ["rim", "core"], "bright": ["blood", "rim"], "cavity": ["cavity"]}
    task = build_task("mine", {"rim": 7, "core": 1, "blood": 300, "cavity": 2}, regions)
    holds_RK = np.array([[0, 1, 1, 0, 0], [0, 1, 0, 1, 0], [0, 0, 0, 0, 1]], np.float32)
    phase = phases_of(layers.apply(Settings(), {"network.outputs": outputs}), task)[-1]
    rng = np.random.default_rng(0)
    labels_BV = rng.integers(5, size=(2, 60), dtype=np.uint8)
    one_hot_BKV = np.eye(5, dtype=np.float32)[labels_BV].transpose(0, 2, 1)
    targets = one_hot_BKV if outputs == "classes" else holds_RK @ one_hot_BKV
    logits = rng.normal(0, 3, targets.shape).astype(np.float32)
    if outputs == "classes":
        softmax = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
        probabilities, cross_entropy = holds_RK @ softmax, -np.log((softmax * targets).sum(1)).mean()
    else:
        probabilities = 1 / (1 + np.exp(-logits))
        cross_entropy = np.logaddexp(0, np.where(targets, -logits, logits)).mean()

    logits, labels_BV = torch.from_numpy(logits), torch.from_numpy(labels_BV)
    np.testing.assert_array_equal(torch.cat([part.targets(labels_BV) for part in phase.channels_by_part], 1), targets)
    found = phase.channels.region_probabilities(logits, phase.region_classes)
    np.testing.assert_allclose(found, probabilities, atol=1e-6)
    assert value("cross_entropy", logits, labels_BV, phase.channels) == pytest.approx(cross_entropy, rel=1e-5)


def test_terms_add_with_their_weights():
    loss = Loss({"cross_entropy": 2, "dice": 0.1, "focal": 0}, {"tversky": {"alpha": 0.5}})
    assert loss(WT_LOGITS, WT_LABELS, WHOLE).item() == pytest.approx(-ln(0.216) / 2 + 0.024, rel=1e-5)


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.integers(0, 2**16), st.sampled_from(LAYOUTS))
def test_identities_between_terms(seed, channels):
    batch = (*random_batch(len(channels), seed), channels)
    assert value("tversky", *batch, alpha=0.5, beta=0.5) == pytest.approx(value("dice", *batch), rel=1e-5)
    assert value("focal", *batch, gamma=0) == pytest.approx(value("cross_entropy", *batch), rel=1e-5)
    if channels is CLASSES:
        expected = F.cross_entropy(batch[0], batch[1].long()).item()
        assert value("cross_entropy", *batch) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("channels", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_finite_for_empty_and_full_targets_and_saturated_logits(channels, dtype):
    options = {"focal": {"gamma": 0.5}, "generalised_dice": {"per_case": 0.5}, "dice": {"per_case": 0.5}}
    loss = Loss(EVERY_TERM, options)
    for fill in (0, 3):
        for level in (-6e4, 0.0, 6e4):
            # More voxels than float16 can count.
            logits = torch.zeros(1, len(channels), 260, 260, dtype=dtype)
            logits[:, -1] = level
            logits.requires_grad_()
            result = loss(logits, torch.full((1, 260, 260), fill, dtype=torch.uint8), channels)
            result.backward()
            assert result.dtype == torch.float32
            assert result.isfinite()
            assert logits.grad.isfinite().all()


@pytest.mark.parametrize("term", TERMS)
@pytest.mark.parametrize("highest", [0, 3])
def test_a_perfect_answer_costs_nothing(term, highest):
    labels = random_batch(1)[1].clamp(max=highest)
    regions = torch.stack([labels > region for region in range(3)], 1)
    classes = F.one_hot(labels.long(), 4).movedim(-1, 1)
    assert value(term, 60.0 * regions - 30, labels, REGIONS) == pytest.approx(0, abs=1e-6)
    assert value(term, 60.0 * classes, labels, CLASSES) == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("channels", LAYOUTS)
def test_layout_and_autocast_change_nothing(channels):
    logits, labels = random_batch(len(channels))
    logits = logits.bfloat16()
    loss = Loss(EVERY_TERM, {})
    with torch.autocast("cpu"):
        mixed = loss(logits.contiguous(memory_format=torch.channels_last_3d), labels, channels)
    assert mixed == loss(logits.float(), labels, channels)


@pytest.mark.parametrize(
    ("weights", "options", "message"),
    [
        ({"dise": 1}, {}, "'dise'.*dice, cross_entropy"),
        ({"dice": 1}, {"fokal": {}}, "'fokal'"),
        ({"dice": 1}, {"dice": {"gamma": 2}}, "'gamma'.*per_case, smooth"),
        ({"dice": 1}, {"dice": {"per_case": 2}}, "dice.per_case is 2"),
        ({"focal": 1}, {"focal": {"gamma": math.nan}}, "focal.gamma is nan"),
        ({"dice": -1, "focal": 2}, {}, "dice is -1"),
        ({"dice": math.nan}, {}, "dice is nan"),
        ({"dice": 0}, {}, "every loss weight is 0"),
        ({}, {}, "every loss weight is 0"),
    ],
)
def test_bad_settings_are_refused(weights, options, message):
    with pytest.raises(InputError, match=message):
        Loss(weights, options)


def test_mismatched_tensors_are_refused():
    logits, labels = random_batch(3)
    with pytest.raises(ValueError, match="needs 4 channels of logits, not 3"):
        value("dice", logits, labels, CLASSES)
    with pytest.raises(ValueError, match="do not fit"):
        value("dice", logits, labels[:1], REGIONS)


def values_and_gradients(share, wrap):
    images, labels = random_batch(2)
    labels[0] = 0  # so that the ranks' own sums differ widely
    labels[1].clamp_(max=1)
    results = []
    for channels in LAYOUTS:
        torch.manual_seed(0)
        layer = nn.Conv3d(2, len(channels), 1)
        network = wrap(layer)
        loss = Loss(EVERY_TERM, {"dice": {"per_case": 0.3}, "generalised_dice": {"per_case": 0.5}})
        result = loss(network(images[share]), labels[share], channels)
        result.backward()
        results.append([result.detach(), layer.weight.grad, layer.bias.grad])
    return results


def run_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=120), world_size=2, rank=rank)
    results = values_and_gradients(slice(2 * rank, 2 * rank + 2), nn.parallel.DistributedDataParallel)
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_two_processes_match_one(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)
    expected = values_and_gradients(slice(None), lambda layer: layer)
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected)
