"""The whole pipeline on generated phantoms. It shows that things work; its scores are not accuracy."""

from omtseg.data import storage
from omtseg.data.phantoms import write_phantoms
from omtseg.jobs.cube import cube
from omtseg.jobs.evaluate import Evaluation, evaluate
from omtseg.jobs.predict import predict
from omtseg.jobs.progress import say
from omtseg.jobs.run import Choices
from omtseg.jobs.train import train

TRAINING_PHANTOMS = 24
TEST_PHANTOMS = 6
SETTINGS = {"omt.size": 32, "network.widths": [8, 16, 32, 64], "view.copies": 1, "net0.epochs": 25, "train.epochs": 30}


def demo(out: str) -> Evaluation:
    """Write phantoms, train on some, segment the others and score them, all under `out`."""
    folders = ("phantoms/train", "phantoms/test", "run", "masks", "scores", "cube")
    known, unseen, run, masks, scores, cubes = (storage.join(storage.absolute(out), name) for name in folders)
    say(f"Making {TRAINING_PHANTOMS + TEST_PHANTOMS} phantoms.")
    write_phantoms(known, TRAINING_PHANTOMS)
    example, *_ = write_phantoms(unseen, TEST_PHANTOMS, seed=1000)
    model = train(known, run, Choices("cpu", overrides=SETTINGS)).model
    assert model is not None
    predict(model, unseen, masks)
    cube(example, cubes, Choices(overrides={"omt.size": 96}), model=model)
    return evaluate(masks, unseen, scores)
