"""Measure both brain-to-cube solvers, and rewrite the tables and pictures of docs/solvers.md.

    OMP_NUM_THREADS=1 python -m benchmarks.solvers DATA OUT [--model MODEL] [--parts compare partitions ...]

DATA holds glioma-1mm and glioma-2mm/{train,test}. OUT gets each map's figures as CSV, and pictures of the real
brains, which must not be published. Phase II densities come from the expert's label here, which is fair for judging a
map and never for a segmentation score. Exits with 1 if a map fails or a target is missed.
"""

import argparse
import re
import resource
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from omtseg.config.schemes import GLIOMA
from omtseg.data.case import read_case, relabelled
from omtseg.data.find.discovery import find_cases
from omtseg.data.labels import in_region
from omtseg.data.phantoms import make_phantom
from omtseg.errors import MapError
from omtseg.omt import CubeMap, solve
from omtseg.omt.density import dilate, equalise, grow, tumour_density, whole_brain_density
from omtseg.omt.homotopy import map_mesh
from omtseg.storage.tables import write_csv

DOCS = Path(__file__).parents[1] / "docs"
PHASES = ("I", "II")
SOLVERS: dict[str, dict[str, Any]] = {
    "entropic": {},
    "homotopy": {"solver": "homotopy"},
    "homotopy, 9 mm mesh": {"solver": "homotopy", "mesh_mm": 9.0},
}
PARTITIONS = (1, 2, 3, 5, 7, 9, 11, 13, 15, 20, 30, 45)
DILATIONS_MM = (0, 2, 3, 4, 5, 6, 8, 10)
# Figure: heading, format, and which end is the worst.
FIGURES = {
    "cpu_s": ("CPU seconds", ".2f", max),
    "folded_percent": ("Inverted cells, %", ".4f", max),
    "mass_error": ("Mass error", ".3f", max),
    "transport_cost": ("Transport cost", ".4f", max),
    "enlarged_ratio": ("Enlarged ratio", ".2f", min),
    **{region: (f"Round trip, {region}", ".4f", min) for region in GLIOMA.region_names},
    "tetrahedra": ("Tetrahedra", ",.0f", max),
    "mass_distortion": ("Mass distortion", ".3f", max),
    "mass_ratio_sd": ("Local mass ratio, SD", ".3f", max),
    "folded_before_repair": ("Inverted tetrahedra before repair", ".0f", max),
    "folded_tetrahedra": ("Inverted tetrahedra", ".0f", max),
}
# For the homotopy solver's medians at 1 mm.
AT_MOST = {"cpu_s": 5.0, "folded_percent": 0.1, "mass_error": 0.10}
AT_LEAST = dict.fromkeys(GLIOMA.region_names, 0.99)
MAX_MEMORY_GB = 2.0

Row = dict[str, Any]


@dataclass(frozen=True)
class Brain:
    name: str
    flair: Tensor
    mask: Tensor
    labels: Tensor
    spacing_mm: tuple[float, float, float]

    def density(self, phase: str) -> tuple[Tensor, Tensor | None]:
        """The paper's density for a phase, and the region in which it refines the mesh."""
        equalised, support = equalise(self.flair, self.mask), grow(self.mask)
        if phase == "I":
            return whole_brain_density(equalised, support, 1.0), None
        region = dilate(self.labels > 0, 5.0, self.spacing_mm) & self.mask
        return tumour_density(equalised, support, region, 1.75, 5.0, self.spacing_mm), region

    def solve(self, phase: str, solver: str, size: int) -> tuple[CubeMap, float]:
        """The map, and the CPU seconds that `solve` took."""
        density, region = self.density(phase)
        refine = region if SOLVERS[solver] else None
        start = time.process_time()
        cube_map = solve(density, self.spacing_mm, size, refine=refine, **SOLVERS[solver])
        return cube_map, time.process_time() - start


def read_brains(folder: Path, stride: int = 1) -> Iterator[Brain]:
    cases = find_cases(str(folder)).cases
    if not cases:
        sys.exit(f"{folder} holds no cases.")
    for files in cases[::stride]:
        case = relabelled(read_case(files, with_labels=True), GLIOMA)
        flair = case.image[case.modalities.index("flair")]
        yield Brain(case.name, *map(torch.from_numpy, (flair, case.brain, case.labels)), case.spacing_mm)


def phantom_brain() -> Brain:
    phantom = make_phantom(3, shape=(112, 128, 112), spacing_mm=(1.5, 1.5, 1.5))
    flair = torch.from_numpy(phantom.image[0]).float()
    return Brain("phantom", flair, flair > 0, torch.from_numpy(phantom.labels), (1.5, 1.5, 1.5))


def publish(name: str, table: Sequence[Sequence[str]], note: str = "") -> None:
    """Print a table, and put it between its markers in the page."""
    header, *body = table
    text = "\n".join("| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *body))
    text += f"\n\n{note}" if note else ""
    print(f"\n{name}\n{text}", flush=True)
    page = DOCS / "solvers.md"
    marked = re.compile(f"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    page.write_text(marked.sub(lambda match: f"{match[1]}\n{text}\n\n{match[2]}", page.read_text("utf-8")), "utf-8")


def measure(brain: Brain, phase: str, solver: str, size: int) -> Row:
    row: Row = {"case": brain.name, "phase": phase, "solver": solver, "size": size}
    try:
        cube_map, cpu_s = brain.solve(phase, solver, size)
    except MapError as error:
        print(f"{brain.name}, phase {phase}, {solver}: {error}")
        return row | {"error": str(error)}
    row |= cube_map.quality() | {"cpu_s": cpu_s, "enlarged_ratio": cube_map.enlarged_ratio(brain.labels > 0)}
    row["folded_percent"] = 100 * row["folds"] / (size - 1) ** 3
    present = ((region, in_region(brain.labels, GLIOMA.indices(region))) for region in GLIOMA.region_names)
    return row | {region: cube_map.round_trip_dice(mask) for region, mask in present if mask.any()}


def summarise(rows: list[Row]) -> list[list[str]]:
    """Median (worst) of each figure, for each phase and solver."""
    groups = {
        f"{phase}: {solver}": [row for row in rows if (row["phase"], row["solver"]) == (phase, solver)]
        for phase in PHASES
        for solver in SOLVERS
    }
    table = [["", *groups], ["Maps made", *(f"{sum('cpu_s' in r for r in g)} of {len(g)}" for g in groups.values())]]
    for key, (heading, style, worst) in FIGURES.items():
        columns = ([row[key] for row in group if key in row] for group in groups.values())
        table.append([heading, *(f"{np.median(v):{style}} ({worst(v):{style}})" if v else "" for v in columns)])
    return table


def compare(data: Path, out: Path) -> list[str]:
    """Every solver on every case and both phases. Returns what was missed."""
    for solver in SOLVERS:
        phantom_brain().solve("II", solver, 16)  # loads the compiled code, which is not timed
    sets = {"1mm": (["glioma-1mm"], 128), "2mm": (["glioma-2mm/train", "glioma-2mm/test"], 64)}
    rows = {
        name: [
            measure(brain, phase, solver, size)
            for folder in folders
            for brain in read_brains(data / folder)
            for phase in PHASES
            for solver in SOLVERS
        ]
        for name, (folders, size) in sets.items()
    }
    memory_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    publish("1mm", summarise(rows["1mm"]), f"The process that made all maps peaked at {memory_gb:.2f} GB.")
    publish("2mm", summarise(rows["2mm"]))
    every = rows["1mm"] + rows["2mm"]
    write_csv(str(out / "maps.csv"), every, list(dict.fromkeys(key for row in every for key in row)))

    missed = [f"{row['case']}: no {row['solver']} map" for row in every if "error" in row]
    missed += ["memory"] if memory_gb > MAX_MEMORY_GB else []
    for phase in PHASES:
        judged = [row for row in rows["1mm"] if (row["phase"], row["solver"]) == (phase, "homotopy")]
        median = {key: np.median([row[key] for row in judged if key in row]) for key in AT_MOST | AT_LEAST}
        missed += [f"phase {phase}: {key}" for key, limit in AT_MOST.items() if not median[key] <= limit]
        missed += [f"phase {phase}: {key}" for key, limit in AT_LEAST.items() if not median[key] >= limit]
    return missed


def sweep_partitions(data: Path, out: Path) -> None:
    """Figures 6 and 7 of paper 1, on every eighth training case."""
    rows: list[Row] = []
    local: list[tuple[Any, Any]] = []
    for index, brain in enumerate(read_brains(data / "glioma-2mm/train", 8)):
        for phase in PHASES:
            density, region = brain.density(phase)
            refine = None if region is None else region.numpy()
            for partitions in PARTITIONS:
                start = time.process_time()
                mapped = map_mesh(density.numpy(), brain.spacing_mm, partitions=partitions, refine=refine)
                timing = {"case": brain.name, "phase": phase, "p": partitions, "cpu_s": time.process_time() - start}
                rows.append(timing | mapped.diagnostics())
                if index == 0 and phase == "II":
                    local.append((mapped.vertex_distortions(), mapped.mass_ratios()))
    write_csv(str(out / "partitions.csv"), rows)

    def by_p(key: str, phase: str) -> Any:
        return np.array([row[key] for row in rows if row["phase"] == phase]).reshape(-1, len(PARTITIONS))

    figure = Figure((12, 6.4), layout="constrained")
    top, bottom = figure.subfigures(2, 1)
    labels = [str(partitions) for partitions in PARTITIONS]
    for axes, title, values in zip(
        top.subplots(1, 2), ("Local mass distortion", "Local mass ratio"), zip(*local, strict=True), strict=True
    ):
        axes.boxplot(values, whis=(1, 99), showfliers=False)
        axes.set(title=f"{title} of one brain's vertices, phase II", xticklabels=labels, xlabel="p", yscale="log")
    titles = {
        "mass_distortion": "Total mass distortion",
        "mass_ratio_mean": "Mean local mass ratio",
        "mass_ratio_sd": "SD of the local mass ratio",
    }
    for axes, (key, title) in zip(bottom.subplots(1, 3), titles.items(), strict=True):
        for phase in PHASES:
            values = by_p(key, phase)
            axes.plot(PARTITIONS, np.median(values, axis=0), ".-", label=f"phase {phase}: median and range")
            axes.fill_between(PARTITIONS, values.min(axis=0), values.max(axis=0), alpha=0.2)
        axes.axvline(11, color="grey", linestyle=":")
        axes.set(title=f"{title}, {len(values)} brains", xlabel="p", xscale="log")
        axes.set_xticks((1, 2, 3, 5, 11, 20, 45), ("1", "2", "3", "5", "11", "20", "45"))
    axes.legend()
    figure.savefig(DOCS / "images/solvers-partitions.png", dpi=90)

    table = [["p", *labels]]
    for key, heading, style in (("mass_distortion", "Mass distortion", ".3f"), ("cpu_s", "CPU seconds", ".1f")):
        for phase in PHASES:
            table.append([f"{heading}, {phase}", *(f"{x:{style}}" for x in np.median(by_p(key, phase), axis=0))])
    for phase in PHASES:
        wins = np.bincount(by_p("mass_distortion", phase).argmin(axis=1), minlength=len(PARTITIONS))
        table.append([f"Brains best at this p, {phase}", *map(str, wins)])
    publish("partitions", table)


def draw(brain: Brain, path: Path) -> None:
    """For each phase and solver: a slice of the cube through the tumour, and that slice's grid in the brain."""
    figure = Figure((12, 6.2), layout="constrained")
    for row, phase in zip(figure.subplots(2, 4), PHASES, strict=True):
        for (in_brain, in_cube), solver in zip(row.reshape(2, 2), ("entropic", "homotopy"), strict=True):
            cube_map, _ = brain.solve(phase, solver, 128)
            tumour = cube_map.to_cube(brain.labels > 0)
            level = int(tumour.sum(dim=(0, 1)).argmax())
            shades = {"cmap": "gray", "origin": "lower", "vmin": 0, "vmax": float(brain.flair.max())}
            in_cube.imshow(cube_map.to_cube(brain.flair)[:, :, level].T, **shades)
            in_cube.contour(tumour[:, :, level].T, [0.5], colors="tab:orange", linewidths=1)
            in_brain.imshow(brain.flair[:, :, int((brain.labels > 0).sum(dim=(0, 1)).argmax())].T, **shades)
            i, j, _ = cube_map.cube_to_voxel[:, :, :, level]
            lines = np.linspace(0, 127, 22).round().astype(int)
            in_brain.plot(i[:, lines], j[:, lines], i[lines].T, j[lines].T, color="tab:cyan", linewidth=0.6)
            in_brain.set(title=f"Phase {phase}, {solver}: grid", xticks=[], yticks=[])
            in_cube.set(title="cube", xticks=[], yticks=[])
    figure.savefig(path, dpi=80)


def sweep_dilation(data: Path, model: str) -> None:
    """Figure 8 of paper 1: Net0's whole tumour, dilated by m, against the expert's, on the test cases."""
    from omtseg.infer import Segmenter

    segmenter = Segmenter.load(model)
    scores = []
    for files in find_cases(str(data / "glioma-2mm/test")).cases:
        case = relabelled(read_case(files, with_labels=True), GLIOMA)
        found, truth = segmenter.locate(case).cpu() >= 0.5, torch.from_numpy(case.labels) > 0
        for radius_mm in DILATIONS_MM:
            covered = dilate(found, radius_mm, case.spacing_mm) & torch.from_numpy(case.brain)
            hits = int((covered & truth).sum())
            scores.append((hits / max(int(truth.sum()), 1), hits / max(int(covered.sum()), 1)))
    by_metric = np.array(scores).reshape(-1, len(DILATIONS_MM), 2).transpose(2, 0, 1)
    figure = Figure((9, 3.4), layout="constrained")
    table = [["m, mm", *map(str, DILATIONS_MM)]]
    for axes, title, values in zip(figure.subplots(1, 2), ("Sensitivity", "Precision"), by_metric, strict=True):
        for name, statistic in (("maximum", np.max), ("median", np.median), ("mean", np.mean), ("minimum", np.min)):
            axes.plot(DILATIONS_MM, statistic(values, axis=0), ".-", label=name)
        axes.set(title=f"{title}, {len(values)} cases", xlabel="m, mm", ylim=(0, 1.02))
        table.append([f"Mean {title.lower()}", *(f"{x:.3f}" for x in values.mean(axis=0))])
    axes.legend()
    figure.savefig(DOCS / "images/solvers-dilation.png", dpi=90)
    publish("dilation", table, "![Sensitivity and precision against m](images/solvers-dilation.png)")


def main() -> None:
    parts = ("compare", "partitions", "pictures", "dilation")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", help="a trained two-phase model, for the part `dilation`")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    if "dilation" in arguments.parts and not arguments.model:
        parser.error("the part `dilation` needs --model. Give one, or name the other --parts.")
    torch.set_num_threads(1)
    arguments.out.mkdir(parents=True, exist_ok=True)
    (DOCS / "images").mkdir(exist_ok=True)
    missed = compare(arguments.data, arguments.out) if "compare" in arguments.parts else []
    if "partitions" in arguments.parts:
        sweep_partitions(arguments.data, arguments.out)
    if "pictures" in arguments.parts:
        draw(phantom_brain(), DOCS / "images/solvers-phantom.png")
        for brain in read_brains(arguments.data / "glioma-1mm"):
            draw(brain, arguments.out / f"{brain.name}.png")
    if "dilation" in arguments.parts:
        sweep_dilation(arguments.data, arguments.model)
    if missed:
        sys.exit("Missed: " + "; ".join(missed))


if __name__ == "__main__":
    main()
