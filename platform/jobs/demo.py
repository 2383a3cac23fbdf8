"""The whole pipeline on generated phantoms. It shows that things work; its scores are not accuracy."""

import os
import tempfile

from omtseg import storage
from omtseg.data.phantoms import write_phantoms
from omtseg.jobs.cube import CUBE_FILES, cube
from omtseg.jobs.evaluate import SCORE_TABLES, Evaluation, evaluate
from omtseg.jobs.predict import predict
from omtseg.jobs.train import train
from omtseg.report.progress import say
from omtseg.runs.configuration import Configuration
from omtseg.storage.outputs import OutputFolder, require_folder_name

TRAINING_PHANTOMS = 24
TEST_PHANTOMS = 6
SETTINGS = {
    "omt.size": 32,
    "network.widths": [8, 16, 32, 64],
    "view.copies": 1,
    "net0.epochs": 15,
    "train.epochs": 20,
    "train.validations": 3,
    "predict.checkpoints": 1,
    # Phantoms need none of these, which take time.
    "network.mirrored": False,
    "augment.missing": 0,
    "augment.thick_slices": 0,
    "train.second_lesions": 0,
}


def demo(out: str) -> Evaluation:
    """Write phantoms, train on some, segment the others and score them, all under `out`.

    Example:
        demo("demo").summary
    """
    outputs = OutputFolder(storage.absolute(out))
    require_folder_name(outputs.folder)
    folders = ("phantoms/train", "phantoms/test", "run", "masks", "scores", "cube")
    known, unseen, run, masks, scores, cubes = map(outputs.path, folders)
    OutputFolder(scores).require(SCORE_TABLES)
    OutputFolder(cubes).require(CUBE_FILES)
    say(f"Making {TRAINING_PHANTOMS + TEST_PHANTOMS} phantoms.")
    example = _write_phantoms(outputs)
    model = train(known, run, Configuration("cpu", overrides=SETTINGS)).model
    assert model is not None
    predict(model, unseen, masks)
    cube(example, cubes, Configuration(overrides={"omt.size": 96}), model=model)
    return evaluate(masks, unseen, scores)


def _write_phantoms(outputs: OutputFolder) -> str:
    """Write both sets, unless a user's file has one of their names, and return the first test case's folder."""
    with tempfile.TemporaryDirectory(prefix="omtseg-demo-") as draft:
        write_phantoms(storage.join(draft, "phantoms/train"), TRAINING_PHANTOMS)
        example, *_ = write_phantoms(storage.join(draft, "phantoms/test"), TEST_PHANTOMS, seed=1000)
        drafts = {os.path.relpath(path, draft): path for path in storage.list_files(draft)}
        outputs.require(drafts)
        for name, path in drafts.items():
            outputs.write(name, storage.read_bytes(path))
        return outputs.path(os.path.relpath(example, draft))
