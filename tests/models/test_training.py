import itertools

import pytest
import torch

from omtseg.config.settings import AugmentSettings, Schedule
from omtseg.data.feed import Batch
from omtseg.models.augment import augment
from omtseg.models.fit import fit, nested_depth
from omtseg.models.optimisers import learning_rate
from omtseg.models.orientations import voting_orientations
from omtseg.models.trainer import DivergedError, Trainer
from tests.tiny import tiny

CPU = torch.device("cpu")


def trainer(**overrides):
    return Trainer(
        tiny({k.replace("__", "."): v for k, v in overrides.items()}).resolve(), CPU, net0=False, trust_code=False
    )


def batches_from(first):
    for step in itertools.count(first):
        images = torch.randn(2, 8, 8, 8, 4, generator=torch.Generator().manual_seed(step)).half()
        yield Batch(images, (images[..., 0] * 2).clamp(0, 3).byte(), [2 * step, 2 * step + 1])


@pytest.mark.parametrize("optimiser", ["adamw", "adam", "sgd", "muon"])
def test_a_resumed_run_ends_exactly_where_an_unbroken_one_does(tmp_path, optimiser):
    unbroken, first, second = (trainer(train__optimiser=optimiser, train__epochs=4) for _ in range(3))
    before = {name: tensor.clone() for name, tensor in unbroken.network.state_dict().items()}
    assert fit(unbroken, batches_from, 3, [], str(tmp_path / "a"))
    assert not fit(first, batches_from, 3, [], str(tmp_path / "b"), until=0.5)
    assert fit(second, batches_from, 3, [], str(tmp_path / "b"))
    assert (first.progress.step, second.progress.step) == (6, 12)
    torch.testing.assert_close(second.best_weights(), unbroken.best_weights(), rtol=0, atol=0)
    assert not any(torch.equal(before[name], tensor) for name, tensor in unbroken.network.state_dict().items())


def test_a_cut_checkpoint_is_rebuilt(tmp_path):
    path = tmp_path / "checkpoint"
    fit(trainer(), batches_from, 2, [], str(path), until=0.5)
    path.write_bytes(path.read_bytes()[:-100])
    again = trainer()
    assert fit(again, batches_from, 2, [], str(path))
    assert [row["epoch"] for row in again.progress.history] == [1, 2, 3]


def test_a_time_limit_shortens_the_schedule(tmp_path):
    hurried = trainer(train__epochs=10_000, train__max_minutes=1e-6)
    assert fit(hurried, batches_from, 2, [], str(tmp_path / "a"))
    assert len(hurried.progress.history) == len(hurried.best_weights()) == 1


def test_each_binary_network_keeps_its_own_best_checkpoints():
    separate = trainer(network__outputs="separate", train__keep_best=2)
    for epoch, scores in enumerate([(0.9, 0.1, 0.5), (0.1, 0.9, 0.5), (0.5, 0.5, 0.5)]):
        for part in separate.network.parts:
            part.head.bias.data.fill_(epoch)
        separate.offer(scores)
    epochs = [[int(state[f"parts.{n}.head.bias"]) for n in range(3)] for state in separate.best_weights().values()]
    assert epochs == [[0, 1, 2], [2, 2, 1]]


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_empty_targets_and_constant_channels_train_in_half_precision(precision):
    half = trainer(train__precision=precision, augment__intensity=0, augment__bias_field=0, augment__noise=0)
    batch = Batch(torch.ones(2, 16, 16, 16, 4).half(), torch.zeros(2, 16, 16, 16).byte(), [0, 1])
    assert all(0 <= half.step(batch, 1e-3) < 10 for _ in range(3))
    assert all(parameter.isfinite().all() for parameter in half.network.parameters())


def test_a_loss_that_is_not_finite_stops_the_run():
    batch = next(batches_from(0))
    with pytest.raises(DivergedError):
        trainer().step(batch._replace(images=batch.images * torch.nan), 1e-3)


@pytest.mark.parametrize("shape", [(8, 8, 8), (8, 8)])
def test_augmentation_moves_image_and_label_together(shape):
    depth = torch.randint(0, 4, shape, generator=torch.Generator().manual_seed(0)).byte()
    results = [augment(depth[..., None].half(), depth, seed, AugmentSettings(intensity=0)) for seed in range(6)]
    assert all(torch.equal(image[..., 0].byte(), moved) for image, moved in results)
    assert len({moved.numpy().tobytes() for _, moved in results}) == 6


def test_the_five_orientations_are_the_papers():
    cube = torch.arange(27.0).view(1, 3, 3, 3)
    paper = [cube, cube.rot90(1, (1, 2)), cube.flip(1), cube.flip(2), cube.flip(1).rot90(1, (1, 2))]
    ours = voting_orientations("all", 8, 3)
    assert {tuple(o.apply(cube).flatten().tolist()) for o in ours[:5]} == {tuple(c.flatten().tolist()) for c in paper}
    assert all(torch.equal(o.undo(o.apply(cube)), cube) for o in ours)


def test_the_papers_schedule_drops_five_percent_every_ten_epochs():
    schedule = Schedule(schedule="step", learning_rate=1e-4)
    assert [learning_rate(schedule, epoch, 300) for epoch in (9.9, 10, 25)] == pytest.approx([1e-4, 0.95e-4, 0.9025e-4])


def test_regions_are_nested():
    probabilities = torch.tensor([[0.1, 0.9, 0.9, 0.9, 0.9], [0.9, 0.1, 0.9, 0.9, 0.9], [0.9, 0.9, 0.1, 0.9, 0.9]])
    assert nested_depth(probabilities, torch.tensor([True] * 4 + [False])).tolist() == [0, 1, 2, 3, 0]


def test_a_float16_overflow_skips_the_step_of_every_optimiser():
    half = trainer(train__precision="float16", train__optimiser="muon")
    half.network.parts[0].stem.weight.register_hook(lambda gradient: gradient * torch.inf)
    half.step(next(batches_from(0)), 1e-3)
    assert all(parameter.isfinite().all() for parameter in half.network.parameters())
