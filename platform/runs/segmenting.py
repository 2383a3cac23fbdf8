"""Segment many cases. On GPUs it is a stream: CPU tasks read and write, and an actor for each GPU does the rest."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from omtseg.cluster import connection
from omtseg.cluster.fanout import LOST, Step, explain, fan_out, stream, uses_ray
from omtseg.config.task import Task
from omtseg.data.case import Case, read_case
from omtseg.data.find.files import CaseFiles
from omtseg.data.labels import Labels
from omtseg.infer.inference import Inference
from omtseg.infer.packed_case import PackedCase, spread
from omtseg.infer.result import Findings, Segmentation, conclude, finish, segmentation_of
from omtseg.infer.segmenter import Segmenter
from omtseg.models.saved import ModelDescription, read_members
from omtseg.report.figures import case_figure, lesion_centres, on_grid_of, pictured_sequences
from omtseg.report.registration import Registration
from omtseg.storage import StorageError

Row = dict[str, Any]
REGISTERING_SECONDS = 3.0  # that a DICOM case takes to read, at first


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
    def end(self, result: Segmentation, carried: Any) -> Row:
        """The case's row. Of the scans, `result.case` may hold only those of its picture."""

    def wants_probabilities(self) -> bool:
        """If not, `end` may be given none, which spares their way back from the GPU."""
        return True

    def read_case(self, files: CaseFiles, *, with_labels: bool = False) -> Case:
        """The case with the sequences, and at the resolution, that the model needs."""
        last = self.description.phases()[-1]
        return read_case(files, last.sequences_of(files), with_labels=with_labels, working_mm=last.view.working_mm)

    def rows(self, cases: Sequence[CaseFiles], description: str) -> Iterator[Row]:
        settings = self.description.settings
        view, predict = self.description.phases()[-1].view, settings.predict
        passes = self.description.members * predict.checkpoints * predict.orientations * predict.maps
        seconds_each = 0.5 + passes * (0.02 if view.magnifies and view.side <= 64 else 1.0)
        seconds_each += REGISTERING_SECONDS * any(files.series for files in cases)
        lost = partial(_failed, message=LOST)
        # Even one case must leave a head that has no GPU.
        in_cluster = connection.on_cluster() or (connection.ray_allowed() and connection.connected())
        if uses_ray(len(cases), seconds_each) or (in_cluster and self.device.startswith("cuda")):
            connection.connect(self.device)
            if connection.wants_gpu(self.device):
                connection.require(1, 1, 1, "Add a GPU node, or choose the device cpu.")
                return stream(self.gpu_steps(), cases, description, lost=lost)
        return fan_out(self._whole, cases, description, seconds_each=seconds_each, lost=lost)

    def gpu_steps(self) -> list[Step]:
        job = replace(self, device=connection.worker_device(self.device))
        return [Step(job._read), Step(job._segment, on_gpu=True), Step(job._write)]

    def segmenter(self) -> Segmenter:
        return _loaded(self.model, self.description.model_dump_json(), self.device)

    def _whole(self, files: CaseFiles) -> Row:
        segmenter = self.segmenter()  # a model that cannot load is no case's fault
        started = time.monotonic()
        try:
            if isinstance(begun := self.begin(files), dict):
                return begun
            case, carried = begun
            inference = Inference.start(case, segmenter.phases, self.description.members, segmenter.device)
            segmenter.advance(inference)
            return self._ended(finish(case, inference, self.description, self.written), carried, started)
        except Exception as error:  # one bad case never stops a batch
            return _blamed(files, error)

    def _read(self, files: CaseFiles) -> "_Read | Row":
        started = time.monotonic()
        try:
            if isinstance(begun := self.begin(files), dict):
                return begun
            return _Read(files, PackedCase.of(begun[0]), carried=begun[1], seconds=time.monotonic() - started)
        except Exception as error:
            return _blamed(files, error)

    def _segment(self, read: "_Read | Row") -> "_Segmented | Row":
        if isinstance(read, dict):
            return read
        segmenter = self.segmenter()
        started = time.monotonic()
        try:
            raw, brain = read.case.on(segmenter.device)
            inference = Inference.of_tensors(raw, brain, read.case.rest, segmenter.phases, self.description.members)
            segmenter.advance(inference)
            findings, probabilities = conclude(inference, self.description, self.written, read.case.rest.frame)
            wanted = probabilities if self.wants_probabilities() else probabilities[:0]
            in_brain = [region[brain].cpu().numpy() for region in wanted]
        except Exception as error:
            return _blamed(read.files, error)
        seconds = read.seconds + time.monotonic() - started
        rest = read.case.rest
        pictured = read.case if rest.registered_to else read.case.only(pictured_sequences(rest.modalities))
        return _Segmented(replace(read, case=pictured, seconds=seconds), findings, in_brain)

    def _write(self, segmented: "_Segmented | Row") -> Row:
        if isinstance(segmented, dict):
            return segmented
        read = segmented.read
        started = time.monotonic() - read.seconds
        try:
            case = read.case.unpacked()
            probabilities = spread(list(map(torch.from_numpy, segmented.probabilities)), torch.from_numpy(case.brain))
            result = segmentation_of(case, segmented.findings, probabilities.numpy(), self.description, self.written)
            return self._ended(result, read.carried, started)
        except Exception as error:
            return _blamed(read.files, error)

    def _ended(self, result: Segmentation, carried: Any, started: float) -> Row:
        result.row["seconds"] = round(time.monotonic() - started, 2)
        return self.end(result, carried)


@dataclass(frozen=True)
class _Read:
    files: CaseFiles
    case: PackedCase
    carried: Any
    seconds: float  # of work on the case so far


@dataclass(frozen=True)
class _Segmented:
    read: _Read
    findings: Findings
    probabilities: list[NDArray[np.float32]]  # for each region, at the brain's voxels


def picture_of(result: Segmentation, truth: Labels | None = None) -> bytes:
    case = result.case
    return case_figure(
        dict(zip(case.modalities, case.image, strict=True)),
        case.spacing_mm,
        result.task,
        on_grid_of(case, result.native[1], result.native[0].affine) if result.native else result.labels,
        truth=truth,
        cube=result.cube,
        cube_labels=result.cube_labels,
        centres=lesion_centres(result.lesions.rows, case.frame.affine),
        registration=Registration(case.brain, case.registered_to) if case.registered_to else None,
    )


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
