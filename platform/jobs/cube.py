"""One brain's cube, to look at."""

import gzip
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import nibabel
import numpy as np
import torch
from numpy.typing import NDArray

from omtseg import storage
from omtseg.config import layers
from omtseg.config.schemes import GLIOMA, is_glioma
from omtseg.config.sequences import sequence_order
from omtseg.config.settings import Settings
from omtseg.data.case import add_labels, read_case
from omtseg.data.find.options import ReadOptions
from omtseg.data.labels import in_region, to_values
from omtseg.data.scan import Scan
from omtseg.data.views import build_view
from omtseg.data.views.omt import OmtView
from omtseg.errors import InputError
from omtseg.infer.inference import Inference
from omtseg.infer.inputs import find_one_case
from omtseg.infer.segmenter import Segmenter
from omtseg.report.cube import cube_picture
from omtseg.report.progress import say
from omtseg.runs.configuration import Configuration
from omtseg.storage.outputs import OutputFolder, require_folder_name

CUBE_FILES = ("cube.nii.gz", "cube.png", "quality.json")
_CUBE_LABELS = "cube_labels.nii.gz"


def cube(
    case_folder: str,
    out: str,
    configuration: Configuration = Configuration(),
    reading: ReadOptions = ReadOptions(),
    *,
    model: str | None = None,
    trust_code: bool = False,
) -> Mapping[str, Any]:
    """Write cube.nii.gz, cube.png and quality.json to `out`, and return the quality figures.

    Without a model this is the phase I cube. With one (a folder, or "included"), its Net0 finds the tumour for the
    phase II cube.
    A label, if there is one, is only carried along, to cube_labels.nii.gz and the round-trip figures.

    Example:
        The cube in which a model's Net0 magnifies the tumour::

            cube("data/case-001", "cube", model="run/model")["mass_error"]
    """
    outputs = OutputFolder(storage.absolute(out))
    require_folder_name(outputs.folder)
    outputs.require(CUBE_FILES)
    segmenter = Segmenter.load(model, trust_code=trust_code) if model else None
    base = segmenter.settings if segmenter else Settings()
    settings = configuration.resolve(base)
    if segmenter:
        settings = layers.apply(settings, {"data": base.data.model_dump()})
    modalities = segmenter.task.sequences if segmenter else settings.data.modalities
    partial = segmenter.description.takes_subsets if segmenter else modalities is None
    files = find_one_case(case_folder, modalities, reading, partial=partial)
    sequences = files.among(modalities) if modalities else sorted(files.scans, key=sequence_order)
    case = read_case(files, sequences, working_mm=build_view(settings).working_mm)
    if files.label is not None:
        outputs.require([_CUBE_LABELS])
        if segmenter and files.scheme is None and not is_glioma(segmenter.task):  # a glioma's values vary by release
            files = replace(files, scheme=segmenter.task)
        try:
            case = add_labels(case, files)
        except InputError as error:
            say(f"The cube is shown without labels. {error}")
    scan = (
        Inference.start(case, segmenter.phases, 1, fine=True).scan
        if segmenter
        else Scan.of(case, settings.data.scaling)
    )
    tumour = segmenter.locate(case).cpu() >= settings.net0.threshold if segmenter else None
    started = time.perf_counter()
    cube_map = OmtView(settings).place(scan, tumour, settings.omt.predict_gamma if model else settings.net0.gammas[0])
    figures = {"seconds": time.perf_counter() - started, **cube_map.quality()}

    image = cube_map.to_cube(case.image)
    outputs.remove(_CUBE_LABELS)
    outputs.write("cube.nii.gz", _encode(np.moveaxis(image, 0, -1)))
    cube_labels = None
    if case.labels is not None:
        task = case.task or GLIOMA  # an empty label may have none
        cube_labels = cube_map.to_cube(case.labels)
        outputs.write(_CUBE_LABELS, _encode(to_values(cube_labels, task)))
        labels = torch.from_numpy(case.labels)
        regions = {name: in_region(labels, task.indices(name)) for name in task.region_names}
        if regions[task.magnified].any():
            figures["enlarged_ratio"] = cube_map.enlarged_ratio(regions[task.magnified])
        figures |= {f"round_trip_{name}": cube_map.round_trip_dice(region) for name, region in regions.items()}
    picture = cube_picture(
        case.image[0],
        case.spacing_mm,
        image[0],
        cube_map.cube_to_voxel,
        task=case.task,
        labels=case.labels,
        cube_labels=cube_labels,
    )
    outputs.write("cube.png", picture)
    outputs.write_json("quality.json", figures)
    return figures


def _encode(volume: NDArray[Any]) -> bytes:
    """A cube has no place in the scanner, so its affine is the identity."""
    return gzip.compress(nibabel.Nifti1Image(volume, np.eye(4)).to_bytes(), compresslevel=1, mtime=0)
