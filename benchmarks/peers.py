"""Side by side with nnU-Net, MONAI and OTT-JAX: `python -m benchmarks.peers DATA --models CPU_MODEL GPU_MODEL`.

Needs the `peers` extra. DATA holds labelled 1 mm cases. nnU-Net plans its own network from them. The peers' weights are
random, which does not change their speed, and each tool runs at its default precision on the CPU.
"""

import argparse
import tempfile
import time
from pathlib import Path

import nibabel
import numpy as np
import torch

from benchmarks import nnunet_data
from benchmarks.measuring import NO_VOTING, best_seconds, show
from benchmarks.pipeline import phase_two_map
from omtseg.data.case import read_case
from omtseg.data.find.discovery import find_cases
from omtseg.infer import Segmenter
from omtseg.metrics.boxes import bounding_box
from omtseg.omt import entropic, solve


def wall_seconds(work, repeats=1):
    return best_seconds(work, repeats, time.perf_counter)


def planned_nnunet(cases, folder):
    """A predictor for the network that nnU-Net plans for these cases."""
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
    from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    planned, dataset = nnunet_data.plan(cases, folder)
    plans = PlansManager(planned)
    plan = plans.get_configuration(nnunet_data.CONFIGURATION)
    network = get_network_from_plans(
        plan.network_arch_class_name,
        plan.network_arch_init_kwargs,
        plan.network_arch_init_kwargs_req_import,
        len(dataset["channel_names"]),
        plans.get_label_manager(dataset).num_segmentation_heads,
        deep_supervision=False,
    )
    predictor = nnUNetPredictor(device=torch.device("cpu"), allow_tqdm=False)
    predictor.manual_initialization(network, plans, plan, [network.state_dict()], dataset, "nnUNetTrainer", (0, 1, 2))
    print(f"nnU-Net's patch is {plan.patch_size}")
    return predictor


def monai_segresnet(files, out):
    """The network, window and overlap of MONAI's BraTS bundle."""
    from monai.inferers import sliding_window_inference
    from monai.networks.nets import SegResNet
    from monai.transforms import LoadImage, NormalizeIntensity

    network = SegResNet(init_filters=16, in_channels=4, out_channels=3).eval()
    image = NormalizeIntensity(nonzero=True, channel_wise=True)(
        LoadImage(ensure_channel_first=True)(list(files.scan_paths))
    )
    with torch.no_grad():
        logits = sliding_window_inference(image[None], (240, 240, 160), 1, network, overlap=0.5)
    nibabel.save(nibabel.Nifti1Image((logits[0] > 0).sum(0).byte().numpy(), np.asarray(image.affine)), out)


def segmentation(cases, models, folder, mirroring):
    files, out = cases[0], str(folder / "mask.nii.gz")

    def ours(model, overrides=None):
        segmenter = Segmenter.load(model, "cpu", overrides=overrides)
        return wall_seconds(lambda: segmenter.segment(read_case(files)).save(out), 2)

    predictor = planned_nnunet(cases, folder)

    def nnunet(use_mirroring):
        predictor.use_mirroring = use_mirroring
        return wall_seconds(
            lambda: predictor.predict_from_files_sequential([nnunet_data.scan_paths(files)], [str(folder / "nnunet")])
        )

    seconds = {
        "cpu preset": ours(models[0]),
        "gpu preset": ours(models[1]),
        "gpu preset, no voting": ours(models[1], NO_VOTING),
    }
    seconds["MONAI SegResNet"] = wall_seconds(lambda: monai_segresnet(files, out))
    seconds["nnU-Net, no mirroring"] = nnunet(False)
    if mirroring:
        seconds["nnU-Net"] = nnunet(True)
    for name, value in seconds.items():
        show(f"{name}, files to mask, wall s", value)
    for peer, name, least in (
        ("nnU-Net, no mirroring", "cpu preset", 50),
        ("nnU-Net, no mirroring", "gpu preset, no voting", 4),
        ("nnU-Net", "gpu preset", 10),
    ):
        if peer in seconds:
            show(f"{peer} / {name}", seconds[peer] / seconds[name], least=least)


def transport(files):
    """The same finest-level problem and tolerance. Kernel mode is OTT-JAX's quick one; compiling is not counted."""
    import jax

    jax.config.update("jax_enable_x64", True)
    from ott.geometry import costs, grid
    from ott.problems.linear.linear_problem import LinearProblem
    from ott.solvers.linear.sinkhorn import Sinkhorn

    case = read_case(files, with_labels=True)
    density = phase_two_map(case).density
    ours = best_seconds(lambda: solve(density, case.spacing_mm, 128))
    side_mm = float(density.count_nonzero() * np.prod(case.spacing_mm)) ** (1 / 3)
    brain, _ = entropic.centred(density[bounding_box(density.numpy())], [side / side_mm for side in case.spacing_mm])
    level = entropic.Level(brain, 64)
    # OTT-JAX has one grid for both measures, so the cube is a box of the brain's cells, scaled as in our kernel.
    axes = [np.asarray(x) / np.sqrt(s) for x, s in zip(level.centres, brain.stretch, strict=True)]
    shares = [
        np.clip((s / 2 - np.abs(x.numpy())) / float(x[1] - x[0]) + 0.5, 0, 1)
        for x, s in zip(level.centres, brain.stretch, strict=True)
    ]
    cube = np.einsum("i,j,k->ijk", *shares).ravel()
    geometry = grid.Grid(x=axes, cost_fns=[costs.SqEuclidean()], epsilon=2 * level.epsilon)
    problem = LinearProblem(geometry, level.mass.numpy().ravel(), cube / cube.sum())
    sinkhorn = (
        jax.jit(Sinkhorn(lse_mode=False, threshold=entropic.TOLERANCE, max_iterations=10_000)).lower(problem).compile()
    )
    start = time.process_time()
    result = jax.block_until_ready(sinkhorn(problem))
    theirs = time.process_time() - start
    valid = bool(result.converged) and bool(np.isfinite(np.asarray(result.g)[cube > 0]).all())
    show("our 128³ map, CPU s", ours)
    show(f"OTT-JAX's potentials, {int(result.n_iters)} rounds, {'valid' if valid else 'NOT VALID'}, CPU s", theirs)
    if valid:
        show("OTT-JAX / ours", theirs / ours, least=50)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument(
        "--models", nargs=2, metavar=("CPU_MODEL", "GPU_MODEL"), help="without them, only the map is timed"
    )
    parser.add_argument("--no-mirroring", action="store_true", help="leave out nnU-Net's default, which takes minutes")
    arguments = parser.parse_args()
    cases = find_cases(arguments.data).cases
    if arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            segmentation(cases, arguments.models, Path(folder), not arguments.no_mirroring)
    torch.set_num_threads(1)
    transport(cases[0])


if __name__ == "__main__":
    main()
