import itertools
import threading
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from omtseg.config.schemes import GLIOMA
from omtseg.config.sequences import GLIOMA_SEQUENCES
from omtseg.config.settings import Schedule
from omtseg.errors import InputError
from omtseg.models import weights
from omtseg.models.decoding import labels_from_regions
from omtseg.models.orientations import voting_orientations
from omtseg.models.phase import phases_of
from omtseg.training.checkpoints import Checkpoints
from omtseg.training.feed import Batch
from omtseg.training.loop import train_network
from omtseg.training.optimisers import learning_rate
from omtseg.training.trainer import DivergedError, Trainer
from tests.tiny import tiny

CPU = torch.device("cpu")


def trainer(**overrides):
    settings = tiny({key.replace("__", "."): value for key, value in overrides.items()}).resolve()
    return Trainer(phases_of(settings, GLIOMA.with_sequences(GLIOMA_SEQUENCES))[-1], CPU)


def batches_from(first):
    for step in itertools.count(first):
        images = torch.randn(2, 8, 8, 8, 4, generator=torch.Generator().manual_seed(step))
        yield Batch(images, (images[..., 0] * 2).clamp(0, 3).byte(), [2 * step, 2 * step + 1])


@pytest.mark.parametrize("optimiser", ["adamw", "adam", "sgd", "muon"])
def test_a_resumed_run_ends_exactly_where_an_unbroken_one_does(tmp_path, optimiser):
    unbroken, first, second = (trainer(train__optimiser=optimiser, train__epochs=4) for _ in range(3))
    before = {name: tensor.clone() for name, tensor in unbroken.network.state_dict().items()}
    assert train_network(unbroken, batches_from, 3, [], str(tmp_path / "a"))
    assert not train_network(first, batches_from, 3, [], str(tmp_path / "b"), until=0.5)
    assert train_network(second, batches_from, 3, [], str(tmp_path / "b"))
    assert (first.progress.step, second.progress.step) == (6, 12)
    torch.testing.assert_close(second.best_weights(), unbroken.best_weights(), rtol=0, atol=0)
    assert not any(torch.equal(before[name], tensor) for name, tensor in unbroken.network.state_dict().items())


def zero_blocks(data):
    middle = len(data) // 2
    return data[:middle] + bytes(4096) + data[middle + 4096 :]


@pytest.mark.parametrize("damage", [zero_blocks, lambda data: data[:-100], lambda data: b""])
@pytest.mark.parametrize(("damaged", "resumed_from"), [(1, 2), (2, 0)])
def test_a_damaged_checkpoint_is_named_and_never_used(tmp_path, damage, damaged, resumed_from):
    unbroken, again = trainer(), trainer()
    train_network(unbroken, batches_from, 2, [], str(tmp_path / "unbroken"))
    for until in (0.3, 0.6):
        train_network(trainer(), batches_from, 2, [], str(tmp_path / "broken"), until=until)
    newest_first = Checkpoints(str(tmp_path / "broken")).paths[::-1]
    for path in map(Path, newest_first[:damaged]):
        path.write_bytes(damage(path.read_bytes()))
    assert train_network(again, batches_from, 2, [], str(tmp_path / "broken"))
    torch.testing.assert_close(again.best_weights(), unbroken.best_weights(), rtol=0, atol=0)
    assert f"{newest_first[0]} was damaged, so training went on from step {resumed_from}." in again.notes()


def test_a_checkpoint_of_the_first_release_resumes(tmp_path):
    first, second = trainer(), trainer()
    train_network(first, batches_from, 2, [], str(tmp_path / "new"), until=0.5)
    state = first.checkpoint()
    for later in ("skipped_steps", "skipped_in_a_row", "notes"):
        del state.values["progress"][later]
    (tmp_path / "old").write_bytes(weights.encode(state.tensors, {"format": 1, **state.values}))
    assert not train_network(
        second, lambda step: pytest.fail("it trained again"), 2, [], str(tmp_path / "old"), until=0.5
    )
    torch.testing.assert_close(second.network.state_dict(), first.network.state_dict(), rtol=0, atol=0)


def dropout_masks(monkeypatch, rank, steps):
    monkeypatch.setattr("omtseg.training.trainer.rank_and_world", lambda: (rank, 2))
    worker, masks = trainer(), []
    worker.network.register_forward_hook(lambda *_: masks.append(torch.dropout(torch.ones(64), 0.5, True).tolist()))
    for step in steps:
        worker.progress.step = step
        worker.step(next(batches_from(step)), 1e-3)
    return masks


def test_dropout_follows_the_step_and_differs_between_workers(monkeypatch):
    first, second = dropout_masks(monkeypatch, 0, [0, 1])
    assert dropout_masks(monkeypatch, 0, [1]) == [second]
    assert first != second != dropout_masks(monkeypatch, 1, [1])[0]


def test_a_time_limit_shortens_the_schedule(tmp_path):
    hurried = trainer(train__epochs=10_000, train__max_minutes=1e-6)
    assert train_network(hurried, batches_from, 2, [], str(tmp_path / "a"))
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
    for _ in range(3):
        half.step(Batch(torch.ones(2, 16, 16, 16, 4), torch.zeros(2, 16, 16, 16).byte(), [0, 1]), 1e-3)
    half.synchronise()
    assert 0 < half.progress.loss_sum < 10
    assert all(parameter.isfinite().all() for parameter in half.network.parameters())


def test_a_loss_that_is_not_finite_stops_the_run():
    batch, diverging = next(batches_from(0)), trainer()
    diverging.step(batch._replace(images=batch.images * torch.nan), 1e-3)
    diverging.step(batch, 1e-3)
    with pytest.raises(DivergedError, match="loss became nan"):
        diverging.synchronise()


class HostReads(TorchDispatchMode):
    """Counts the operations that make the host wait for a device."""

    count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        self.count += operation.overloadpacket.__name__ in ("_local_scalar_dense", "nonzero", "is_nonzero", "equal")
        return operation(*arguments, **(options or {}))


@pytest.mark.parametrize("optimiser", ["adamw", "sgd", "muon"])
@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_step_reads_nothing_back_from_the_device(optimiser, precision):
    quiet, batch = trainer(train__optimiser=optimiser, train__precision=precision), next(batches_from(0))
    with HostReads() as reads:
        quiet.step(batch, 1e-3)
        assert reads.count == 0
        quiet.synchronise()
    assert reads.count > 0


def test_a_long_epoch_is_validated_cut_short_and_resumed_by_steps(tmp_path, monkeypatch):
    monkeypatch.setattr("omtseg.training.loop.STEPS_BETWEEN_PAUSES", 2)
    monkeypatch.setattr("omtseg.training.loop.validate", lambda *_: [0.5] * 3)
    first, second = (trainer(train__epochs=1, train__validations=4) for _ in range(2))
    assert not train_network(first, batches_from, 16, [None], str(tmp_path / "a"), until=0.5)
    assert train_network(second, batches_from, 16, [None], str(tmp_path / "a"))
    assert [(row["epoch"], row["dice"]) for row in second.progress.history] == [(e, 0.5) for e in (0.25, 0.5, 0.75, 1)]
    assert [row["kept"] for row in second.progress.history] == [False, True, True, True]
    hurried = trainer(train__max_minutes=1e-6)
    assert train_network(hurried, batches_from, 45_000, [], str(tmp_path / "b"))
    assert (hurried.progress.step, len(hurried.best_weights())) == (2, 1)


def test_training_goes_on_while_a_checkpoint_is_written(tmp_path, monkeypatch):
    moved_on, save, steps = threading.Event(), Checkpoints.save, []

    def slow_save(checkpoints, state):
        assert moved_on.wait(30)
        steps.append(state.step)
        save(checkpoints, state)

    def batches(first):
        for step, batch in enumerate(batches_from(first)):
            if step == 3:
                moved_on.set()
            yield batch

    monkeypatch.setattr("omtseg.training.loop.CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(Checkpoints, "save", slow_save)
    assert train_network(trainer(), batches, 2, [], str(tmp_path / "a"))
    assert steps == [2, 4, 6]


def test_a_network_that_cannot_be_compiled_trains_without(monkeypatch):
    def no_compiler(*_):
        raise RuntimeError("no C compiler")

    compile_with = torch.compile
    monkeypatch.setattr(torch, "compile", lambda module, **_: compile_with(module, backend=no_compiler))
    plain = trainer()
    compiled = Trainer(plain.phase, CPU, compiled=True)
    for each in (plain, compiled):
        each.step(next(batches_from(0)), 1e-3)
    torch.testing.assert_close(compiled.network.state_dict(), plain.network.state_dict())
    assert "torch.compile failed" in compiled.notes()[0]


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
    brain = torch.tensor([True] * 4 + [False])
    assert labels_from_regions(probabilities, brain, GLIOMA).tolist() == [0, 1, 2, 3, 0]


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_a_gradient_that_is_not_finite_is_skipped_until_it_persists(precision):
    poisoned = trainer(train__precision=precision, train__optimiser="muon", train__weight_decay=0)
    before = [parameter.clone() for parameter in poisoned.network.parameters()]
    poisoned.network.parts[0].stem.weight.register_hook(lambda gradient: gradient * torch.inf)
    poisoned.step(next(batches_from(0)), 1e-3)
    with pytest.raises(DivergedError, match=r"gradient was not finite.*train\.learning_rate"):
        for batch in itertools.islice(batches_from(1), 30):
            poisoned.step(batch, 1e-3)
            poisoned.synchronise()
    torch.testing.assert_close(list(poisoned.network.parameters()), before, rtol=0, atol=0)


def test_weights_that_are_not_finite_are_never_kept_or_loaded(tmp_path):
    overflowed = trainer()
    next(buffer for name, buffer in overflowed.network.named_buffers() if "running_var" in name).fill_(torch.inf)
    with pytest.raises(DivergedError):
        train_network(overflowed, batches_from, 2, [], str(tmp_path / "a"))
    assert not list(tmp_path.iterdir())
    data = weights.encode({"best0": overflowed.network.state_dict()})
    (path := tmp_path / weights.file_name(data)).write_bytes(data)
    with pytest.raises(InputError, match="diverged"):
        weights.read(str(path))


def test_muon_takes_pytorchs_step_on_a_cpu_without_bfloat16(monkeypatch):
    kernels = []
    for native in (True, False):
        monkeypatch.setattr("omtseg.training.optimisers.cpu_has_bfloat16", lambda native=native: native)
        muon = trainer(train__optimiser="muon", train__precision="float32")
        start = next(iter(muon.optimiser.matrices)).detach().clone()
        muon.step(next(batches_from(0)), 0.01)
        kernels.append(next(iter(muon.optimiser.matrices)).detach() - start)
    assert (kernels[1] - kernels[0]).norm() < 0.05 * kernels[0].norm()
