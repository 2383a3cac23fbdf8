"""The steps of prediction on a GPU, run here on a CPU with every value pickled between them."""

import pickle
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from omtseg.data.case import read_case
from omtseg.data.find.discovery import find_cases
from omtseg.data.phantoms import make_phantom, write_phantom
from omtseg.infer import Segmenter
from omtseg.infer.packed_case import PackedCase
from omtseg.infer.segmenter import describe
from omtseg.runs.segmenting import Segmenting


@dataclass(frozen=True)
class Keeping(Segmenting):
    probabilities: bool = True
    gain: float = 1.0

    def begin(self, files):
        case = read_case(files)
        return replace(case, image=case.image * np.float32(self.gain)), None

    def end(self, result, carried):
        return {"result": result}

    def wants_probabilities(self):
        return self.probabilities


@pytest.fixture
def job(trained_run):
    description = describe(model := str(trained_run / "model"), {}, trust_code=False)
    return Keeping(model, description, "cpu", description.task)


def through_steps(job, files):
    """The result, and the bytes that each step was given."""
    value, sizes = files, []
    for step in job.gpu_steps():
        sizes.append(len(sent := pickle.dumps(value)))
        value = step.function(pickle.loads(sent))
    assert "result" in value, value
    return value["result"], sizes


def test_packing_loses_nothing(phantoms):
    case = read_case(find_cases(str(phantoms)).cases[0])
    gains = np.float32([1, 0.37, -1, 1e9])[:, None, None, None]
    packed = PackedCase.of(case := replace(case, image=case.image * gains))
    assert [values.itemsize for values in packed.sequences] == [2, 4, 2, 4]
    np.testing.assert_array_equal(packed.unpacked().image, case.image, strict=True)
    np.testing.assert_array_equal(packed.unpacked().brain, case.brain, strict=True)


@pytest.mark.parametrize("gain", [1.0, 0.37])
def test_the_steps_give_the_result_of_one_process(job, phantoms, gain):
    job, files = replace(job, gain=gain), find_cases(str(phantoms)).cases[0]
    expected = Segmenter.load(job.model, "cpu").segment(job.begin(files)[0])
    result, _ = through_steps(job, files)
    assert expected.labels.any() and expected.row["trained_on"]
    for name in ("labels", "probabilities", "cube", "cube_labels"):
        np.testing.assert_array_equal(getattr(result, name), getattr(expected, name), strict=True)
    np.testing.assert_array_equal(result.case.image[0], expected.case.image[0])
    assert result.row == expected.row | {"seconds": result.row["seconds"]}


def test_the_actor_makes_every_tensor_on_its_own_device(job, phantoms):
    """A tensor for which no device is named is made on the host of a GPU. Here it holds no data, and cannot be used."""
    read, segment, write = (step.function for step in job.gpu_steps())
    job.segmenter()
    case = read(find_cases(str(phantoms)).cases[0])
    with torch.device("meta"):
        segmented = segment(case)
    np.testing.assert_array_equal(write(segmented)["result"].labels, write(segment(case))["result"].labels)


def test_a_1_mm_case_puts_at_most_60_mb_through_the_store(job, tmp_path):
    write_phantom(str(tmp_path / "case"), make_phantom(5, (240, 240, 155), (1.0, 1.0, 1.0)))
    # The worst of ordinary cases: intensities that are not whole numbers, on the cube of the `gpu` preset.
    settings = job.description.settings
    omt, predict = (
        settings.omt.model_copy(update={"size": 128}),
        settings.predict.model_copy(update={"orientations": 1}),
    )
    description = job.description.model_copy(
        update={"settings": settings.model_copy(update={"omt": omt, "predict": predict})}
    )
    job = replace(job, description=description, probabilities=False, gain=0.37)
    result, sizes = through_steps(job, find_cases(str(tmp_path / "case")).cases[0])
    assert result.cube.shape == (128, 128, 128) and result.case.brain.sum() > 1.2e6
    assert sum(sizes) <= 60e6
