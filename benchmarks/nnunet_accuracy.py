"""Accuracy beside nnU-Net at equal cost: `python -m benchmarks.nnunet_accuracy DATA OUT --model MODEL`.

Needs the `peers` extra. DATA holds `train` and `test`. nnU-Net plans and preprocesses `train` by its defaults, with the
BraTS regions, and nnUNetTrainer trains `3d_fullres` on the CPU. Its masks of `test` are then scored beside the models'.
This shows what each tool gives for the same CPU time. nnU-Net is built for 250,000 steps on a GPU, and in this time
it is far from converged.

Departures from nnU-Net's defaults:
- The poly schedule falls with the CPU time used, step by step, and ends with the budget.
- One network learns from all cases (fold `all`), with no validation, and so there is no ensemble or postprocessing.
- One thread does both the augmentation and the training, so that no CPU time goes on waiting.
- Prediction does not mirror, unless asked to.

The budget counts loading, augmenting and training. Planning, preprocessing and saving are free. A stopped run resumes
from its last checkpoint, and if the budget has changed, the rest of the schedule is fitted into what is now left.
"""

import os

os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # else nnU-Net's large tensors spend its budget on page faults

import argparse
import json
import sys
import time
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks import nnunet_data
from benchmarks.accuracy import show_dice, show_difference
from benchmarks.measuring import omtseg
from omtseg.config.schemes import GLIOMA
from omtseg.data.find.discovery import find_cases
from omtseg.storage.tables import read_csv

CHECKPOINT_MINUTES = 0.5
METRICS = {"dice": "Dice", "lesion_dice": "lesion-wise Dice"}


def preprocess(train_folder, folder, memory_gb):
    from nnunetv2.experiment_planning.plan_and_preprocess_api import preprocess_dataset

    cases, record = find_cases(str(train_folder)).cases, folder / "preprocessed.json"
    inputs = {"cases": [files.name for files in cases], "memory_gb": memory_gb}
    if not record.exists():
        nnunet_data.plan(cases, folder, memory_gb)
        preprocess_dataset(
            nnunet_data.NUMBER, configurations=[nnunet_data.CONFIGURATION], num_processes=[1], show_progress_bar=False
        )
        record.write_text(json.dumps(inputs))
    elif json.loads(record.read_text()) != inputs:
        sys.exit(f"{folder} was planned for other cases or another --memory-gb. Choose a new OUT.")


def train(checkpoint, budget_minutes):
    """Returns the trainer, and a row for each step with the core-minutes used and the schedule's progress after it.

    The learning rate is nnU-Net's 0.01 (1 − progress)^0.9. Each step moves the progress towards 1 by its share of the
    time that was left, so with one budget throughout, progress = minutes / budget.
    """
    from nnunetv2.run.run_training import get_trainer_from_args

    os.environ.update(nnUNet_n_proc_DA="0")  # augment in this process; the planner, before, refuses 0
    torch.set_num_threads(1)
    trainer = get_trainer_from_args(nnunet_data.NAME, nnunet_data.CONFIGURATION, "all", device=torch.device("cpu"))
    trainer.initialize()
    steps, minutes, progress = [], 0.0, 0.0
    if checkpoint.exists():
        state = torch.load(checkpoint)
        trainer.network.load_state_dict(state["network"])
        trainer.optimizer.load_state_dict(state["optimizer"])
        steps = state["steps"]
        minutes, progress = steps[-1]["minutes"], steps[-1]["progress"]
    if progress == 1:
        return trainer, steps
    if budget_minutes <= minutes:
        sys.exit(f"{minutes:.1f} core-minutes are used, and the schedule needs more to end. Raise --core-minutes.")
    batches, _ = trainer.get_dataloaders()
    saved_minutes = minutes
    while progress < 1:
        trainer.lr_scheduler.step(progress * trainer.num_epochs)
        start = time.process_time()
        loss = float(trainer.train_step(next(batches))["loss"])
        spent, left = (time.process_time() - start) / 60, budget_minutes - minutes
        progress = 1 if spent >= left else progress + (1 - progress) * spent / left
        minutes += spent
        rate = trainer.optimizer.param_groups[0]["lr"]
        steps.append({"minutes": minutes, "progress": progress, "learning_rate": rate, "loss": loss})
        print(f"step {len(steps)}: {minutes:.2f} core-minutes, learning rate {rate:.5f}, loss {loss:.3f}", flush=True)
        if progress == 1 or minutes - saved_minutes >= CHECKPOINT_MINUTES:
            state = {"network": trainer.network.state_dict(), "optimizer": trainer.optimizer.state_dict()}
            torch.save(state | {"steps": steps}, partial := checkpoint.with_suffix(".partial"))
            partial.replace(checkpoint)
            saved_minutes = minutes
    return trainer, steps


def predict(trainer, test_folder, masks, mirroring):
    """As nnUNetTrainer predicts its own validation cases. Masks that exist are kept."""
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    trainer.set_deep_supervision_enabled(False)
    predictor = nnUNetPredictor(use_mirroring=mirroring, device=trainer.device, allow_tqdm=False)
    predictor.manual_initialization(
        trainer.network,
        trainer.plans_manager,
        trainer.configuration_manager,
        [trainer.network.state_dict()],
        trainer.dataset_json,
        "nnUNetTrainer",
        (0, 1, 2),
    )
    cases = find_cases(str(test_folder)).cases
    masks.mkdir(parents=True, exist_ok=True)
    predictor.predict_from_files_sequential(
        [nnunet_data.scan_paths(files) for files in cases],
        [str(masks / files.name) for files in cases],
        overwrite=False,
    )


def score(folder, test_folder, *options):
    """Of the masks in `folder`: each metric's WT, TC and ET for each case."""
    omtseg("evaluate", folder / "masks", test_folder, folder / "scores", *options)
    scores = {metric: {} for metric in METRICS}
    rows = read_csv(str(folder / "scores/scores.csv"))
    if {row["region"] for row in rows} != set(GLIOMA.region_names):
        sys.exit(f"The masks in {folder} lack one of the BraTS regions. Give a model that segments all three.")
    for row in rows:
        for metric, by_case in scores.items():
            by_case.setdefault(row["case"], []).append(float(row[metric]))
    return scores


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", nargs="+", default=[], help="omtseg models to score beside it")
    parser.add_argument("--core-minutes", type=float, default=60, help="the budget; 60 is 30 minutes on two cores")
    parser.add_argument("--memory-gb", type=float, help="its planner's target; under 8 gives smaller, quicker steps")
    parser.add_argument("--mirroring", action="store_true", help="predict as nnU-Net does, at eight times the cost")
    arguments = parser.parse_args()
    out, test_folder = arguments.out.resolve(), arguments.data.resolve() / "test"

    nnunet_data.use_folder(out / "nnunet")
    preprocess(arguments.data.resolve() / "train", out / "nnunet", arguments.memory_gb)
    trainer, steps = train(out / "nnunet/checkpoint.pt", arguments.core_minutes)
    folder = out / ("nnunet-mirrored" if arguments.mirroring else "nnunet-unmirrored")
    predict(trainer, test_folder, folder / "masks", arguments.mirroring)
    theirs = score(folder, test_folder, "--prediction-labels", GLIOMA.name)

    patch = "×".join(map(str, trainer.configuration_manager.patch_size))
    print(
        f"\nnnU-Net {version('nnunetv2')} trained on {trainer.dataset_json['numTraining']} cases for "
        f"{steps[-1]['minutes']:.1f} core-minutes: {len(steps)} steps of its usual "
        f"{trainer.num_epochs * trainer.num_iterations_per_epoch:,}, each on {trainer.batch_size} patches of {patch}. "
        f"It predicted {'with' if arguments.mirroring else 'without'} mirroring. "
        f"Scores are {' / '.join(GLIOMA.region_names)}."
    )
    for metric, name in METRICS.items():
        show_dice(f"nnU-Net, {name}", theirs[metric])
    for number, model in enumerate(arguments.model, 1):
        folder = out / f"omtseg-{number}"
        omtseg("predict", model, test_folder, folder / "masks")
        ours = score(folder, test_folder)
        for metric, name in METRICS.items():
            show_dice(f"{model}, {name}", ours[metric])
            show_difference("  minus nnU-Net", ours[metric], theirs[metric])


if __name__ == "__main__":
    main()
