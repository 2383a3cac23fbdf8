"""Checks that need a driver of their own: `python -m tests.cluster.drivers NAME ARGUMENT...` on a cluster."""

import os
import signal
import sys
import uuid
import warnings
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import pytest

from omtseg.cluster import fanout
from omtseg.errors import InputError, OmtsegError
from omtseg.storage import OutageError


def failures(data, model, scratch):
    """These share a driver, and so its workers, whose imports take longer than the checks."""
    impossible_requests(data, model, scratch)
    failing_trials(data, scratch)
    fan_out_failures(scratch)


def fan_out_failures(scratch):
    import ray
    from ray.util.placement_group import placement_group
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    def square(number):
        if number == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        return number**2

    # Only the item that kills its workers is lost, though it shares a task with others.
    with warnings.catch_warnings(record=True) as shown, patch("omtseg.cluster.failed_tasks.say") as say:
        results = list(fanout.fan_out(square, range(20), "Squaring", seconds_each=0.1, lost=lambda number: -number))
    assert sorted(results) == sorted(-3 if number == 3 else number**2 for number in range(20))
    assert not [warning for warning in shown if "deprecated" in str(warning.message)]
    reported = [call.args[0] for call in say.call_args_list]
    assert len(reported) == 1 + fanout.WORKER_DEATHS, reported
    assert all(line.startswith("Squaring: a task failed with WorkerCrashedError") for line in reported), reported

    # A task's large results travel in several blocks, and its small ones in one.
    for size, expected in ((600_000, [2, 2]), (10, [4])):
        taken = patch.object(fanout._Job, "_taken", autospec=True, side_effect=fanout._Job._taken)
        with patch.object(fanout, "BLOCK_BYTES", 1 << 20), taken as blocks:
            job = fanout._Job([fanout.Step(bytes)], dict.fromkeys(range(4), size), "Filling")
            assert list(job._round([range(4)])) == [bytes(size)] * 4
        assert [len(call.args[1]) for call in blocks.call_args_list] == expected, blocks.call_count

    # Tasks also run from a trial's driver, whose placement group holds no CPU and captures its tasks.
    group = placement_group([{"node:__internal_head__": 0.001}])
    in_trial = ray.remote(lambda: list(fanout.stream([fanout.Step(square)], [4], "Squaring"))).options(
        num_cpus=0,
        scheduling_strategy=PlacementGroupSchedulingStrategy(group, placement_group_capture_child_tasks=True),
    )
    assert ray.get(in_trial.remote()) == [16]

    # A module that only the driver has is no case's fault.
    Path(scratch, "only_on_the_driver.py").write_text("def same(value): return value")
    sys.path.append(scratch)
    with pytest.raises(OmtsegError, match="only_on_the_driver") as raised:
        list(fanout.fan_out(import_module("only_on_the_driver").same, range(3), "Importing", lost=str))
    assert fanout.LOST not in str(raised.value)

    def outage(_):
        Path(scratch, f"tried-{uuid.uuid4()}").touch()
        try:
            raise OutageError("S3 is down")
        except OutageError as error:
            return fanout.explain(error)

    # An outage ends the job, and each task waits for it once.
    with pytest.raises(OutageError, match="S3 is down"):
        list(fanout.fan_out(outage, range(600), "Waiting", seconds_each=0.01))
    assert 0 < len(list(Path(scratch).glob("tried-*"))) < 60


def impossible_requests(data, model, scratch):
    from omtseg.jobs.predict import predict
    from omtseg.jobs.train import train
    from omtseg.tune.sweep import tune
    from tests.tiny import tiny

    three = {"train.workers": 3, "train.batch": 3, "net0.batch": 3}
    for job, asked in [
        (partial(train, configuration=tiny(three)), r"3 worker\(s\) of 1 CPU.* only 2"),
        (partial(train, configuration=tiny({"train.cpus": 2})), r"2 CPU.* only 0"),
        (partial(train, configuration=tiny({"train.device": "cuda"})), r"1 GPU.* only 0"),
        (partial(tune, space="dilation", configuration=tiny(three)), r"3 worker.* only 2"),
        (partial(predict, model, device="cuda"), r"1 GPU.* only 0"),
    ]:
        with pytest.raises(InputError, match=asked):
            job(data, f"{scratch}/impossible")


def failing_trials(data, scratch):
    from omtseg.tune.sweep import SearchOptions, tune
    from omtseg.tune.trial import Experiment
    from tests.tiny import tiny

    class Doomed(Experiment):
        def run(self, trial, on_advance):
            if trial.number == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            return super().run(trial, on_advance)

    search = SearchOptions(early_stopping=False)
    Path(space := f"{scratch}/space.yaml").write_text("train.learning_rate: {grid: [0.006, 1.0e+30]}")
    with patch("omtseg.tune.sweep.Experiment", Doomed), patch("omtseg.tune.runner.DRIVER_DEATHS", 1):
        result = tune(data, f"{scratch}/run", space, tiny({"view.phases": 1}), search=search)
    killed, diverged = (failure["message"] for failure in result.failures)
    assert "lost its driver" in killed and diverged.startswith("The loss became"), result.failures
    assert result.best is None

    class Unreachable(Experiment):
        def run(self, trial, on_advance):
            raise OutageError("S3 is down")

    with patch("omtseg.tune.sweep.Experiment", Unreachable), pytest.raises(OutageError, match="S3 is down"):
        tune(data, f"{scratch}/run", space, tiny({"view.phases": 1}), search=search)


def pretended_gpu(model, data, damaged, scratch):
    """Ray schedules for a GPU that is only a number, and the networks run on the CPU."""
    import ray
    import torch

    from omtseg.cluster.launching import Workers
    from omtseg.config import layers
    from omtseg.jobs.predict import predict
    from omtseg.jobs.train import train
    from tests.tiny import tiny

    ray.init(address="local", num_cpus=2, num_gpus=1, include_dashboard=False, object_store_memory=200 << 20)
    # Until we pretend, it is a GPU that PyTorch cannot use, and training takes the CPUs.
    settings = layers.apply(tiny().resolve(), {"train.device": "auto"})
    assert Workers.of(settings.train, settings.train).size(at_once=1) == (2, 0)

    def watched(function, value):
        """Leaves a file for each map, which names the process that solved it and that process's GPUs."""
        from omtseg.omt import solver

        with patch.object(solver, "solve_entropic", wraps=solver.solve_entropic) as solve:
            result = function(value)
        for _ in solve.call_args_list:
            Path(scratch, f"map-{uuid.uuid4()}").write_text(f"{os.getpid()} {len(ray.get_gpu_ids())}")
        return result

    def watched_stream(steps, *arguments, **options):
        for path in Path(scratch).glob("map-*"):
            path.unlink()
        steps = [replace(step, function=partial(watched, step.function)) for step in steps]
        return fanout.stream(steps, *arguments, **options)

    def work_on_the_cpu(*arguments):
        from omtseg.cluster import launching

        assert ray.get_gpu_ids()
        with patch.object(launching, "pick_device", return_value=torch.device("cpu")):
            launching._on_worker(*arguments)

    with (
        patch("omtseg.cluster.connection.wants_gpu", return_value=True),
        patch("omtseg.cluster.launching._on_worker", work_on_the_cpu),
        patch("omtseg.cluster.failed_tasks.say") as say,
        patch("omtseg.runs.segmenting.stream", watched_stream),
    ):
        assert train(data, f"{scratch}/run", tiny({"view.phases": 1})).model
        with patch("omtseg.runs.segmenting.uses_ray", return_value=True):
            predict(model, damaged, f"{scratch}/staged", device="cpu")
    assert not say.called, say.call_args_list
    solvers = [path.read_text() for path in Path(scratch).glob("map-*")]
    assert len(solvers) == 2 * (len(os.listdir(damaged)) - 1)
    assert len(set(solvers)) == 1 and solvers[0].endswith(" 1")

    def square(number):
        if number == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return number**2

    # Only the item that kills the actor is lost, and none of those in its task or its queue.
    steps = [fanout.Step(abs), fanout.Step(square, on_gpu=True), fanout.Step(abs)]
    with patch.object(fanout, "WORKER_DEATHS", 1):
        results = fanout.stream(steps, range(8), "Squaring", lost=lambda number: -number)
        assert sorted(results) == [-1, 0, 4, 9, 16, 25, 36, 49]


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
