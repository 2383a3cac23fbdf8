"""A mask as a DICOM-SEG, which a PACS or a viewer lays over the series that it refers to."""

import hashlib
import io
import itertools
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from omtseg import storage
from omtseg.config.task import CAVITY, CYST, ENHANCING, NECROSIS, OEDEMA, LabelClass, Task
from omtseg.data.extra import require_clinical
from omtseg.data.find.dicom import sources
from omtseg.data.find.dicom.headers import frame_places, quietly, read_header
from omtseg.data.find.files import Series
from omtseg.errors import InputError
from omtseg.storage.keys import key_of

if TYPE_CHECKING:
    from highdicom.seg import SegmentDescription
    from pydicom import Dataset

SERIES_NUMBER_OFFSET = 9000  # added to the source's, so that viewers list the mask after the scans

_ABNORMAL = ("49755003", "SCT", "Morphologically Abnormal Structure")
_LESION = ("52988006", "SCT", "Lesion")
_CODES = {
    OEDEMA: ("79654002", "SCT", "Edema"),
    NECROSIS: ("6574001", "SCT", "Necrosis"),
    ENHANCING: ("C113842", "NCIt", "Enhancing Lesion"),
    CAVITY: _ABNORMAL,  # DICOM's lists have no code for a resection cavity
    CYST: ("367643001", "SCT", "Cyst"),
}
_BRAIN = ("12738006", "SCT", "Brain")
_NETWORK = ("123110", "DCM", "Artificial Intelligence")
# The standard wants these even when they are empty, and anonymisers remove them.
_MAY_BE_EMPTY = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber"),
    *("StudyID", "StudyDate", "StudyTime", "ReferringPhysicianName", "PositionReferenceIndicator"),
)
_TEXT_BYTES = 64
_OFF_GRID_VOXELS = 0.25


def encode_dicom_seg(
    series: Series,
    task: Task,
    labels: NDArray[np.uint8],
    affine: NDArray[np.float64],
    *,
    model: str = "",
    corrected: bool = False,
) -> bytes:
    """A BINARY DICOM-SEG with a segment for each class that is predicted or drawn. It keeps the patient's tags.

    `labels` are (I, J, K) class indices on the grid of `series`, in any order and direction of the axes, and `affine`
    takes their voxels to RAS in mm. `model` is recorded with each segment. A mask that a person has `corrected`
    is marked as semi-automatic. The UIDs follow from the arguments, so a PACS that gets one mask twice keeps one.
    """
    require_clinical("highdicom", "Writing DICOM-SEG")
    try:
        with quietly(), sources.opened(series.archive) as source:
            images = list(source.each(lambda file: read_header(source, file), series.files))
            return _encode(images, task, _in_frames(labels, affine, images), model, corrected=corrected)
    except (storage.OutageError, MemoryError):
        raise
    except InputError as error:
        raise InputError(f"No DICOM-SEG can be written for {series.name}: {error}") from None
    except Exception as error:  # highdicom's messages may quote the patient's tags
        raise InputError(
            f"No DICOM-SEG can be written for {series.name}: its headers break the standard "
            f"({type(error).__name__}). Export the study again, or use the NIfTI mask."
        ) from None


def _in_frames(labels: NDArray[np.uint8], affine: NDArray[np.float64], images: list["Dataset"]) -> NDArray[np.uint8]:
    """(frames, rows, columns) labels, in the order of the images' frames. Voxels are picked, never interpolated."""
    lps_to_voxel = np.linalg.inv(np.diag([-1.0, -1, 1, 1]) @ affine)
    rows, columns = images[0].Rows, images[0].Columns
    places = list(itertools.chain.from_iterable(map(frame_places, images)))
    _, orientation, (row_mm, column_mm) = places[0]
    steps = np.array([np.multiply(orientation[3:], row_mm), np.multiply(orientation[:3], column_mm)])
    steps = steps @ lps_to_voxel[:3, :3].T  # down a column and along a row, in the labels' voxels
    firsts = np.array([position for position, _, _ in places]) @ lps_to_voxel[:3, :3].T + lps_to_voxel[:3, 3]
    down, along = np.abs(steps).argmax(axis=1)
    if down != along:
        across = 3 - down - along
        signs = np.sign(steps[(0, 1), (down, along)]).astype(int)
        planes = labels.transpose(across, down, along)[:, :: signs[0], :: signs[1]]
        indices = firsts[:, across].round().astype(int)
        corner, whole_steps = np.zeros((len(places), 3)), np.zeros((2, 3))
        corner[:, across], corner[:, (down, along)] = indices, (signs < 0) * (np.array([rows, columns]) - 1)
        whole_steps[(0, 1), (down, along)] = signs
        off = max(np.abs(firsts - corner).max(), np.abs(steps - whole_steps).max() * max(rows, columns))
        # A stack may lean a little, which an affine with right angles cannot follow.
        if (
            planes.shape[1:] == (rows, columns)
            and sorted(indices) == list(range(len(planes)))
            and off < _OFF_GRID_VOXELS
        ):
            return np.ascontiguousarray(planes[indices])
    raise InputError("the mask does not lie on its grid.")


def _encode(images: list["Dataset"], task: Task, frames: NDArray[np.uint8], model: str, *, corrected: bool) -> bytes:
    import highdicom
    from pydicom.uid import generate_uid

    _complete(images)
    # A person may have drawn a class that the model does not know.
    predicted = [index for index, name in enumerate(task.class_names, 1) if name not in task.absent or index in frames]
    segment_of_index = np.zeros(len(task.classes) + 1, np.uint8)
    segment_of_index[predicted] = range(1, len(predicted) + 1)
    how = "automatic, then corrected" if corrected else "automatic"
    content = key_of(
        [image.SOPInstanceUID for image in images],
        task,
        hashlib.sha256(frames).hexdigest(),
        model,
        how,
        version("omtseg"),
    )
    segmentation = highdicom.seg.Segmentation(
        source_images=images,
        pixel_array=segment_of_index[frames],
        segmentation_type="BINARY",
        segment_descriptions=[
            _segment(number, task.classes[index - 1], model, corrected=corrected)
            for number, index in enumerate(predicted, 1)
        ],
        series_instance_uid=generate_uid(entropy_srcs=[content, "series"]),
        series_number=SERIES_NUMBER_OFFSET + int(images[0].get("SeriesNumber") or 0) % 1_000_000,
        sop_instance_uid=generate_uid(entropy_srcs=[content, "instance"]),
        instance_number=1,
        manufacturer="omtseg",
        manufacturer_model_name="omtseg",
        software_versions=version("omtseg"),
        device_serial_number="0",
        series_description=f"omtseg: {how}, for research use only",
        content_label="RESEARCH",
        content_description="Not for clinical use",
        specific_character_set="ISO_IR 192",
    )
    segmentation.ContentQualification = "RESEARCH"
    file = io.BytesIO()
    segmentation.save_as(file)
    return file.getvalue()


def _complete(images: list["Dataset"]) -> None:
    """Add what highdicom needs and the files lack."""
    from pydicom.uid import generate_uid

    first = images[0]
    first.decode()  # its texts are copied into a file of another character set
    for keyword in _MAY_BE_EMPTY:
        first.setdefault(keyword, "")
    # Viewers then match the mask to its series by the references to the images.
    frame_of_reference = first.get("FrameOfReferenceUID") or generate_uid(entropy_srcs=[first.SeriesInstanceUID])
    for frame in first.get("PerFrameFunctionalGroupsSequence", [])[:1]:  # these are the same in every frame
        shared = first.SharedFunctionalGroupsSequence[0]
        for group in filter(frame.__contains__, ("PixelMeasuresSequence", "PlaneOrientationSequence")):
            shared.add(frame[group])
    for image in images:
        image.FrameOfReferenceUID = frame_of_reference
        if "PixelSpacing" in image and not image.get("SliceThickness"):
            ends = np.array([one.ImagePositionPatient for one in (first, images[-1])], float)
            image.SliceThickness = f"{np.linalg.norm(ends[1] - ends[0]) / (len(images) - 1):.6g}"


def _segment(number: int, kind: LabelClass, model: str, *, corrected: bool) -> "SegmentDescription":
    import highdicom
    from pydicom.sr.coding import Code

    parameters: dict[str, Any] | None = {"model": _text(model).replace("=", " ").replace(",", " ")} if model else None
    return highdicom.seg.SegmentDescription(
        segment_number=number,
        segment_label=_text(kind.name),
        segmented_property_category=Code(*_ABNORMAL),
        segmented_property_type=Code(*_CODES.get(kind.tissue, _LESION)),
        algorithm_type="SEMIAUTOMATIC" if corrected else "AUTOMATIC",
        algorithm_identification=highdicom.AlgorithmIdentificationSequence(
            "omtseg", Code(*_NETWORK), version("omtseg"), parameters=parameters
        ),
        anatomic_regions=[Code(*_BRAIN)],
        display_color=highdicom.color.CIELabColor.from_rgb(*kind.colour),
    )


def _text(text: str) -> str:
    """As a DICOM long string, in which a backslash would start a second value."""
    return text.replace("\\", "/").encode()[:_TEXT_BYTES].decode(errors="ignore")
