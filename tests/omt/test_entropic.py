"""The entropic solver against a dense reference, closed forms and awkward masks."""

import numpy as np
import ot
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.hard_masks import HARD_DENSITIES
from omtseg.errors import InputError, MapError
from omtseg.omt import entropic, solve
from omtseg.omt.quality import count_folds


def centres(size):
    return (np.indices((size,) * 3) + 0.5) / size


def ellipsoid(shape):
    offsets = np.indices(shape) - (np.array(shape)[:, None, None, None] - 1) / 2
    return ((offsets / (np.array(shape)[:, None, None, None] / 2 - 1)) ** 2).sum(0) <= 1


def test_one_level_agrees_with_dense_sinkhorn():
    density = ellipsoid((9, 11, 8)) * np.exp(np.random.default_rng(0).random((9, 11, 8)))
    brain, _ = entropic.centred(torch.tensor(density).float(), [1 / 7] * 3)
    level = entropic.Level(brain, 6)
    u, residual, _ = entropic.minimise(level, torch.zeros(6, 6, 6, dtype=torch.float64), 1e-5)
    assert residual < 1e-5

    x = np.stack(np.meshgrid(*level.centres, indexing="ij"), -1).reshape(-1, 3)
    mass = level.mass.numpy().ravel()
    x, mass = x[mass > 0], mass[mass > 0]
    y = centres(6).reshape(3, -1).T - 0.5
    plan = ot.sinkhorn(
        np.full(216, 1 / 216), mass, ot.dist(y, x) / 2, level.epsilon, method="sinkhorn_log", numItermax=5000
    )
    np.testing.assert_allclose(
        level.read_map(u, entropic.cube_axis(6, u.device)).reshape(3, -1).T, 216 * plan @ x, atol=2e-4
    )


@pytest.mark.parametrize(("shape", "spacing_mm"), [((40, 40, 40), (1, 1, 1)), ((30, 50, 20), (2, 1, 3))])
def test_a_uniform_box_maps_linearly(shape, spacing_mm):
    expected = centres(48) * np.array(shape)[:, None, None, None] - 0.5
    error = np.abs(solve(np.ones(shape), spacing_mm, 48).cube_to_voxel - expected)
    assert error.max() < 0.6
    assert error[:, 4:-4, 4:-4, 4:-4].max() < 0.1


def test_a_product_density_maps_by_its_quantiles():
    rates = (2.0, -1.0, 0.5)
    x = centres(60)
    density = np.exp(sum(rate * x[axis] for axis, rate in enumerate(rates)))
    y = centres(48)
    expected = np.stack([np.log1p(y[axis] * np.expm1(rate)) / rate for axis, rate in enumerate(rates)]) * 60 - 0.5
    assert np.abs(solve(density, size=48).cube_to_voxel - expected)[:, 2:-2, 2:-2, 2:-2].max() < 0.35


@pytest.mark.parametrize("name", HARD_DENSITIES)
def test_awkward_masks_give_valid_maps(name):
    cube_map = solve(HARD_DENSITIES[name](2.0), (2, 2, 2), 72)
    assert count_folds(cube_map.points) == 0
    assert cube_map.mass_error() < 0.15


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    shape=st.tuples(*[st.integers(6, 30)] * 3),
    spacing_mm=st.tuples(*[st.floats(0.5, 5)] * 3),
    scale=st.sampled_from([1e-200, 1.0, 1e200]),
    seed=st.integers(0, 99),
)
def test_any_blob_maps_inside_itself_without_folds(shape, spacing_mm, scale, seed):
    density = ellipsoid(shape) * np.exp(2 * np.random.default_rng(seed).random(shape)) * scale
    points = solve(density, spacing_mm, 16).cube_to_voxel
    assert points.min() >= -0.5
    assert (points.max(axis=(1, 2, 3)) <= np.array(shape) - 0.5).all()
    assert count_folds(torch.from_numpy(points)) == 0


def test_a_level_that_does_not_converge_falls_back_and_says_so(monkeypatch):
    real = entropic.minimise
    monkeypatch.setattr(
        entropic, "minimise", lambda level, *rest: real(level, *rest) if level.n < 48 else (None, np.nan, 1)
    )
    quality = solve(ellipsoid((30, 30, 30)), size=48).quality()
    assert (quality["level"], quality["target_level"], quality["folds"]) == (24, 48, 0)


def test_no_converged_level_is_an_error(monkeypatch):
    monkeypatch.setattr(entropic, "MAX_EVALUATIONS", 1)
    with pytest.raises(MapError, match="no valid map"):
        solve(ellipsoid((30, 30, 30)), size=16)


@pytest.mark.parametrize(
    ("density", "options", "message"),
    [
        (np.ones((4, 4)), {}, "3D"),
        (np.full((4, 4, 4), np.nan), {}, "finite"),
        (-np.ones((4, 4, 4)), {}, "non-negative"),
        (np.zeros((4, 4, 4)), {}, "zero everywhere"),
        (np.ones((4, 4, 4)), {"spacing_mm": (1, 0, 1)}, "spacing_mm"),
        (np.ones((4, 4, 4)), {"size": 10_000}, "size"),
        (np.ones((4, 4, 4)), {"partitions": 11}, "neither mesh nor steps"),
        (np.ones((4, 4, 4)), {"solver": "magic"}, "Unknown solver"),
    ],
)
def test_bad_requests_are_refused(density, options, message):
    with pytest.raises((InputError, MapError), match=message):
        solve(density, **options)
