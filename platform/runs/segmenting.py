"""Segment many cases. On GPUs it is a stream: CPU tasks read and map, and GPU actors run the networks."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

from omtseg.cluster import connection
from omtseg.cluster.fanout import LOST, Step, explain, fan_out, stream, uses_ray
from omtseg.config.task import Task
from omtseg.data.case import Case
from omtseg.data.find.files import CaseFiles
from omtseg.infer.inference import Inference
from omtseg.infer.result import Segmentation, finish
from omtseg.infer.segmenter import Segmenter
from omtseg.models.saved import ModelDescription, read_members
from omtseg.storage import StorageError

Row = dict[str, Any]


@dataclass(frozen=True)
class Segmenting(ABC):
    """A job says what happens before and after the networks. Each case ends as one row."""

    model: str
    description: ModelDescription
    device: str
    written: Task  # the task in which masks are written

    @abstractmethod
    def begin(self, files: CaseFiles) -> tuple[Case, Any] | Row:
        """The case and anything that `end` needs, or the finished row if there is nothing to do."""

    @abstractmethod
    def end(self, result: Segmentation, carried: Any) -> Row: ...

    def rows(self, cases: Sequence[CaseFiles], description: str) -> Iterator[Row]:
        settings = self.description.settings
        view, predict = self.description.phases()[-1].view, settings.predict
        passes = self.description.members * predict.checkpoints * predict.orientations * predict.maps
        seconds_each = 0.5 + passes * (0.02 if view.magnifies and view.side <= 64 else 1.0)
        lost = partial(_failed, message=LOST)
        gpus = 0.0
        # Even one case must leave a head that has no GPU.
        in_cluster = connection.on_cluster() or (connection.ray_allowed() and connection.connected())
        if uses_ray(len(cases), seconds_each) or (in_cluster and self.device.startswith("cuda")):
            connection.connect(self.device)
            if connection.wants_gpu(self.device):
                connection.require(1, 1, 1, "Add a GPU node, or choose the device cpu.")
                gpus = 1 / view.phases
        if not gpus:
            return fan_out(self._whole, cases, description, seconds_each=seconds_each, lost=lost)
        job = replace(self, device=connection.worker_device(self.device))
        steps = [Step(job._open)]
        for _ in range(view.phases):
            steps += [Step(partial(job._advance, "project")), Step(partial(job._advance, "forward"), gpus)]
        return stream([*steps, Step(partial(job._advance, "finish"))], cases, description, lost=lost)

    def segmenter(self) -> Segmenter:
        return _loaded(self.model, self.description.model_dump_json(), self.device)

    def _whole(self, files: CaseFiles) -> Row:
        state = self._open(files, device=str(self.segmenter().device))
        for step in ["project", "forward"] * len(self.description.phases()) + ["finish"]:
            state = self._advance(step, state)
        assert isinstance(state, dict)
        return state

    def _open(self, files: CaseFiles, device: str = "cpu") -> "_State | Row":
        started = time.monotonic()
        try:
            begun = self.begin(files)
            if isinstance(begun, dict):
                return begun
            inference = Inference.start(begun[0], self.description.phases(), self.description.members, device)
            return _State(files, inference, begun[1], time.monotonic() - started)
        except Exception as error:  # one bad case never stops a batch
            return _blamed(files, error)

    def _advance(self, step: str, state: "_State | Row") -> "_State | Row":
        if isinstance(state, dict):
            return state
        segmenter = self.segmenter() if step == "forward" else None  # a model that cannot load is no case's fault
        started = time.monotonic()
        try:
            if step == "finish":
                result = finish(state.inference, self.description, self.written)
                result.row["seconds"] = round(state.seconds + time.monotonic() - started, 2)
                return self.end(result, state.carried)
            if segmenter:
                segmenter.forward(state.inference)
            else:
                state.inference.project()
        except Exception as error:
            return _blamed(state.files, error)
        state.seconds += time.monotonic() - started
        return state


@dataclass
class _State:
    files: CaseFiles
    inference: Inference
    carried: Any
    seconds: float


def _blamed(files: CaseFiles, error: Exception) -> Row:
    """The case's row. Storage that refuses anything but the case's own files would refuse every case, so it raises."""
    if isinstance(error, StorageError) and not any(path in str(error) for path in files.scan_paths):
        raise error
    return _failed(files, explain(error))


def _failed(files: CaseFiles, message: str) -> Row:
    return {"case": files.name, "status": "failed", "message": message}


@lru_cache(maxsize=1)
def _loaded(folder: str, description_json: str, device: str) -> Segmenter:
    """Each process loads the networks once."""
    description = ModelDescription.model_validate_json(description_json)
    return Segmenter(description, read_members(folder, description), device)
