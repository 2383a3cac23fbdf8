"""Loss terms against values worked out by hand, and across processes."""

import math
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from omtseg.errors import InputError
from omtseg.models.losses import TERMS, Loss, region_probabilities

LAYOUTS = [(False, 1), (False, 3), (True, 2), (True, 4)]
EVERY_TERM = {name: 0.5 + index for index, name in enumerate(TERMS)}
ln = math.log


def value(term, logits, depth, exclusive=False, **options):
    return Loss({term: 1.0}, {term: options}, exclusive)(logits, depth).item()


def labels(values):
    return torch.tensor(values, dtype=torch.uint8)


def random_batch(channels, seed=0, shape=(4, 5, 3, 2)):
    generator = torch.Generator().manual_seed(seed)
    logits = 3 * torch.randn(shape[0], channels, *shape[1:], generator=generator)
    return logits, torch.randint(0, 4, shape, dtype=torch.uint8, generator=generator)


# Two samples of two voxels: TP = 0.8 + 0.6, FP = 0.5 + 0.1, FN = 0.2 + 0.4. The second sample has no tumour.
WT_LOGITS = torch.tensor([[[0.8, 0.6]], [[0.5, 0.1]]]).logit()
WT_DEPTH = labels([[3, 1], [0, 0]])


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
    assert value(term, WT_LOGITS, WT_DEPTH, **options) == pytest.approx(expected, rel=1e-5)
    two_classes = torch.cat([torch.zeros_like(WT_LOGITS), WT_LOGITS], 1)
    assert value(term, two_classes, WT_DEPTH, True, **options) == pytest.approx(expected, rel=1e-5)


def test_nested_regions_by_hand():
    # Depths 0, 1, 2 make WT two voxels, TC one and ET none.
    logits = torch.tensor([[[0.1, 0.9, 0.8], [0.2, 0.3, 0.5], [0.1, 0.1, 0.2]]]).logit()
    depth = labels([[0, 1, 2]])
    assert value("dice", logits, depth) == pytest.approx(1 - (4.4 / 4.8 + 2 / 3 + 1 / 1.4) / 3, rel=1e-5)
    weighted = (2 * (1.7 / 4 + 0.5) + 1) / (3.8 / 4 + 2 + 0.4 + 1)
    assert value("generalised_dice", logits, depth) == pytest.approx(1 - weighted, rel=1e-5)
    right = 0.9 * 0.9 * 0.8 * 0.8 * 0.7 * 0.5 * 0.9 * 0.9 * 0.8
    assert value("cross_entropy", logits, depth) == pytest.approx(-ln(right) / 9, rel=1e-5)


def test_exclusive_classes_by_hand():
    voxels = [[0.7, 0.1, 0.1, 0.1], [0.5, 0.3, 0.1, 0.1], [0.1, 0.1, 0.2, 0.6]]
    logits = torch.tensor(voxels).log().T.unsqueeze(0)
    depth = labels([[0, 0, 3]])
    assert value("dice", logits, depth, True) == pytest.approx(1 - (1 / 1.5 + 1 / 1.4 + 2.2 / 2.8) / 3, rel=1e-5)
    weighted = (2 * (1.2 / 4 + 0.6) + 1) / (3.3 / 4 + 0.5 + 0.4 + 1.8 + 1)
    assert value("generalised_dice", logits, depth, True) == pytest.approx(1 - weighted, rel=1e-5)
    assert value("cross_entropy", logits, depth, True) == pytest.approx(-ln(0.7 * 0.5 * 0.6) / 3, rel=1e-5)
    regions = torch.tensor([[[0.3, 0.5, 0.9], [0.2, 0.2, 0.8], [0.1, 0.1, 0.6]]])
    torch.testing.assert_close(region_probabilities(logits, True), regions)


def test_region_probabilities_of_the_whole_tumour():
    expected = torch.tensor([[[0.8, 0.6]], [[0.5, 0.1]]])
    torch.testing.assert_close(region_probabilities(WT_LOGITS, False), expected)
    torch.testing.assert_close(region_probabilities(torch.cat([-WT_LOGITS, 0 * WT_LOGITS], 1), True), expected)


def test_terms_add_with_their_weights():
    loss = Loss({"cross_entropy": 2, "dice": 0.1, "focal": 0}, {"tversky": {"alpha": 0.5}}, False)
    assert loss(WT_LOGITS, WT_DEPTH).item() == pytest.approx(-ln(0.216) / 2 + 0.024, rel=1e-5)


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.integers(0, 2**16), st.sampled_from(LAYOUTS))
def test_identities_between_terms(seed, layout):
    exclusive, channels = layout
    batch = (*random_batch(channels, seed), exclusive)
    assert value("tversky", *batch, alpha=0.5, beta=0.5) == pytest.approx(value("dice", *batch), rel=1e-5)
    assert value("focal", *batch, gamma=0) == pytest.approx(value("cross_entropy", *batch), rel=1e-5)
    if channels == 4:
        expected = F.cross_entropy(batch[0], batch[1].long()).item()
        assert value("cross_entropy", *batch) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("exclusive", "channels"), LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_finite_for_empty_and_full_targets_and_saturated_logits(exclusive, channels, dtype):
    options = {"focal": {"gamma": 0.5}, "generalised_dice": {"per_case": 0.5}, "dice": {"per_case": 0.5}}
    loss = Loss(EVERY_TERM, options, exclusive)
    for fill in (0, 3):
        for level in (-6e4, 0.0, 6e4):
            # More voxels than float16 can count.
            logits = torch.zeros(1, channels, 260, 260, dtype=dtype)
            logits[:, -1] = level
            logits.requires_grad_()
            result = loss(logits, torch.full((1, 260, 260), fill, dtype=torch.uint8))
            result.backward()
            assert result.dtype == torch.float32
            assert result.isfinite()
            assert logits.grad.isfinite().all()


@pytest.mark.parametrize("term", TERMS)
@pytest.mark.parametrize("deepest", [0, 3])
def test_a_perfect_answer_costs_nothing(term, deepest):
    depth = random_batch(1)[1].clamp(max=deepest)
    regions = torch.stack([depth > region for region in range(3)], 1)
    classes = F.one_hot(depth.long(), 4).movedim(-1, 1)
    assert value(term, 60.0 * regions - 30, depth) == pytest.approx(0, abs=1e-6)
    assert value(term, 60.0 * classes, depth, True) == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(("exclusive", "channels"), LAYOUTS)
def test_layout_and_autocast_change_nothing(exclusive, channels):
    logits, depth = random_batch(channels)
    logits = logits.bfloat16()
    loss = Loss(EVERY_TERM, {}, exclusive)
    with torch.autocast("cpu"):
        mixed = loss(logits.contiguous(memory_format=torch.channels_last_3d), depth)
    assert mixed == loss(logits.float(), depth)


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
        Loss(weights, options, False)


def test_mismatched_tensors_are_refused():
    logits, depth = random_batch(3)
    with pytest.raises(ValueError, match="2 or 4 channels"):
        value("dice", logits, depth, True)
    with pytest.raises(ValueError, match="do not fit"):
        value("dice", logits, depth[:1])


def values_and_gradients(share, wrap):
    images, depth = random_batch(2)
    depth[0] = 0  # so that the ranks' own sums differ widely
    depth[1].clamp_(max=1)
    results = []
    for exclusive, channels in LAYOUTS:
        torch.manual_seed(0)
        layer = nn.Conv3d(2, channels, 1)
        network = wrap(layer)
        loss = Loss(EVERY_TERM, {"dice": {"per_case": 0.3}, "generalised_dice": {"per_case": 0.5}}, exclusive)
        result = loss(network(images[share]), depth[share])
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
