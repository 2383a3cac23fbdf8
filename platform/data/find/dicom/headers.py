"""Read DICOM headers: of every file the few tags that place it, and of one file in each series what describes it."""

import functools
import io
import math
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import date
from typing import TYPE_CHECKING, Any, NamedTuple

from omtseg.data.extra import require_clinical
from omtseg.data.find.dicom.sources import Source
from omtseg.data.images.nifti import COPY_AGAIN
from omtseg.errors import InputError
from omtseg.storage import OutageError

if TYPE_CHECKING:
    from pydicom import Dataset

SIGNATURE_BYTES = 132
START_BYTES = 1 << 15  # holds most headers up to the pixel spacing
MAX_START_BYTES = 1 << 23
MAX_HEADER_BYTES = 1 << 27  # that of an enhanced file describes every frame

_IMAGE_TYPE, _CLASS, _INSTANCE, _PATIENT, _ECHO_TIME = 0x00080008, 0x00080016, 0x00080018, 0x00100020, 0x00180081
_STUDY, _SERIES, _NUMBER, _POSITION, _ORIENTATION = 0x0020000D, 0x0020000E, 0x00200011, 0x00200032, 0x00200037
_FRAMES, _ROWS, _COLUMNS, _PIXEL_SPACING = 0x00280008, 0x00280010, 0x00280011, 0x00280030
_PLACING_TAGS = (
    *(_IMAGE_TYPE, _CLASS, _INSTANCE, _PATIENT, _ECHO_TIME, _STUDY, _SERIES, _NUMBER),
    *(_POSITION, _ORIENTATION, _FRAMES, _ROWS, _COLUMNS, _PIXEL_SPACING),
)
_BEFORE_PIXELS = 0x7FDFFFFF
_MR_IMAGE = b"1.2.840.10008.5.1.4.1.1.4"
_ENHANCED_MR_IMAGES = (_MR_IMAGE + b".1", _MR_IMAGE + b".4")  # the second is converted from single frames
_DIRECTORY = b"1.2.840.10008.1.3.10"
_NO_AGENT = re.compile(r"|[-0. ]+|no(ne)?|n/?a|nein|kein\w*|non|sans\b.*|without\b.*|no contrast|off", re.IGNORECASE)


class Slice(NamedTuple):
    """One file, or one frame of an enhanced file. Positions and directions are DICOM's: in LPS, and in mm."""

    file: str
    instance: bytes  # the same for copies of one file
    variant: tuple[bytes, bytes]  # the image type and the echo time, by which one series can hold two scans
    position: tuple[float, ...]  # of the first pixel
    orientation: tuple[float, ...]  # the directions along a row and down a column
    pixel_mm: tuple[float, ...]  # between rows, and between columns
    size: tuple[int, int]  # rows and columns


@dataclass(frozen=True)
class Acquisition:
    """How a series was acquired. Times are in ms."""

    modality: str = "MR"
    description: str = ""
    protocol: str = ""
    image_type: tuple[str, ...] = ()
    techniques: tuple[str, ...] = ()  # SE, GR, IR and EP, as in ScanningSequence
    pulse_sequence: str = ""  # the vendor's name for it
    repetition_ms: float | None = None
    echo_ms: float | None = None
    inversion_ms: float | None = None
    flip_degrees: float | None = None
    b_value: float | None = None
    body_part: str = ""
    has_agent: bool = False  # whether the header names a contrast agent, as some scanners do for a whole study
    start_s: float | None = None  # only differences within a study mean anything
    number: int | None = None


@dataclass(frozen=True)
class Person:
    """Whom a study is of. It is only for telling patients apart, and for keeping these very texts out of results."""

    id: str = field(default="", repr=False)
    name: str = field(default="", repr=False)
    birth_date: str = field(default="", repr=False)
    accession: str = field(default="", repr=False)
    is_pseudonym: bool = False  # whether the header declares that the patient's identity has been removed


@dataclass(frozen=True)
class Header:
    acquisition: Acquisition
    person: Person
    series_uid: str
    study_uid: str
    study_date: date | None
    study_s: float | None  # the time of day


def looks_like_dicom(start: bytes) -> bool:
    """Whether a file has DICOM's signature, or starts with one of its first tags, as old files do."""
    return start[128:SIGNATURE_BYTES] == b"DICM" or bool(
        re.match(rb"[\x02\x08]\x00[\x00\x01\x02\x05\x08\x12\x16]\x00", start)
    )


@contextmanager
def quietly() -> Iterator[None]:
    """pydicom warns of each value that breaks the standard, and quotes it. That may be the patient's name."""
    require_clinical("pydicom", "Reading DICOM")
    from pydicom import config

    with warnings.catch_warnings(action="ignore"), config.disable_value_validation():
        yield


def read_slices(source: Source, file: str, start: bytes) -> tuple[tuple[bytes, ...], list[Slice]] | None:
    """What identifies the file's series, and its slices. None for a file of no series, such as a DICOMDIR."""
    if _DIRECTORY in start[:300]:
        return None
    with _damaged():
        dataset, is_whole = _read_up_to(_PIXEL_SPACING, source, file, start, _PLACING_TAGS)
        # Raw values, as converting them would take longer than all the rest.
        raw = {int(element.tag): element.value or b"" for element in dataset.values()}
        kind = raw.get(_CLASS, b"").rstrip(b"\0 ")
        if not is_whole and (kind in (_MR_IMAGE, *_ENHANCED_MR_IMAGES) or _SERIES not in raw):
            raise EOFError
        order = "little" if dataset.original_encoding[1] else "big"
        size = int.from_bytes(raw.get(_ROWS, b""), order), int.from_bytes(raw.get(_COLUMNS, b""), order)  # type: ignore[arg-type]
        series = tuple(raw.get(tag, b"").strip(b"\0 ") for tag in (_PATIENT, _STUDY, _SERIES, _NUMBER))
        variant = raw.get(_IMAGE_TYPE, b""), raw.get(_ECHO_TIME, b"")
        places = [tuple(_numbers(raw.get(tag, b"")) for tag in (_POSITION, _ORIENTATION, _PIXEL_SPACING))]
        if kind in _ENHANCED_MR_IMAGES:
            places = list(frame_places(read_header(source, file)))
        return series, [Slice(file, raw.get(_INSTANCE, b""), variant, at, along, mm, size) for at, along, mm in places]


def read_header(source: Source, file: str) -> "Dataset":
    """Everything but the pixels."""
    with _damaged():
        return _read_up_to(_BEFORE_PIXELS, source, file, source.read(file, START_BYTES))[0]


def frame_places(dataset: "Dataset") -> Iterator[tuple[tuple[float, ...], ...]]:
    """The position, the orientation and the pixel spacing of each frame, in a file of one frame or of many."""
    shared = dataset.get("SharedFunctionalGroupsSequence") or []
    for frame in dataset.get("PerFrameFunctionalGroupsSequence") or [dataset]:
        yield tuple(
            tuple(map(float, (frame.get(group) or (shared and shared[0].get(group)) or [dataset])[0].get(tag) or ()))
            for group, tag in (
                ("PlanePositionSequence", "ImagePositionPatient"),
                ("PlaneOrientationSequence", "ImageOrientationPatient"),
                ("PixelMeasuresSequence", "PixelSpacing"),
            )
        )


def describe(dataset: "Dataset") -> Header:
    """A tag that is missing or malformed is taken to be empty."""
    holders = [dataset]
    with _damaged():
        for keyword in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
            for groups in (dataset.get(keyword) or [])[:1]:
                public = (groups[tag] for tag in list(groups.keys()) if not tag.is_private)
                holders += [group.value[0] for group in public if group.VR == "SQ" and group.value]

    def texts(*keywords: str) -> tuple[str, ...]:
        for keyword in keywords:
            for holder in holders:
                with suppress(Exception):  # pydicom's errors for a malformed value are of many types
                    if keyword in holder and not holder[keyword].is_empty:
                        values = holder[keyword].value if holder[keyword].VM > 1 else [holder[keyword].value]
                        return tuple(str(value).strip() for value in values)
        return ()

    def text(*keywords: str) -> str:
        return " ".join(texts(*keywords))

    def number(*keywords: str) -> float | None:
        values = _numbers(text(*keywords).partition(" ")[0].encode())
        return values[0] if values and values[0] > 0 else None

    techniques = re.findall(r"[A-Z]+", text("ScanningSequence"))
    techniques += {"SPIN": ["SE"], "GRADIENT": ["GR"]}.get(text("EchoPulseSequence"), [])
    techniques += [
        code for code, tag in (("IR", "InversionRecovery"), ("EP", "EchoPlanarPulseSequence")) if text(tag) == "YES"
    ]
    moment = text("AcquisitionDateTime", "FrameAcquisitionDateTime")
    day = _date(text("AcquisitionDate") or moment[:8] or text("SeriesDate", "StudyDate"))
    time_s = _seconds(text("AcquisitionTime") or moment[8:] or text("SeriesTime"))
    series_number = number("SeriesNumber")
    acquisition = Acquisition(
        modality=text("Modality").upper() or "MR",
        description=text("SeriesDescription"),
        protocol=text("ProtocolName"),
        image_type=tuple(
            map(str.upper, texts("ImageType") + texts("AcquisitionContrast") + texts("ComplexImageComponent"))
        ),
        techniques=tuple(techniques),
        pulse_sequence=text("SequenceName", "PulseSequenceName"),
        repetition_ms=number("RepetitionTime"),
        echo_ms=number("EchoTime", "EffectiveEchoTime"),
        inversion_ms=number("InversionTime", "InversionTimes"),
        flip_degrees=number("FlipAngle"),
        b_value=number("DiffusionBValue"),
        body_part=text("BodyPartExamined").upper(),
        has_agent=not _NO_AGENT.fullmatch(text("ContrastBolusAgent"))
        or text("ContrastBolusAgentAdministered") == "YES",
        start_s=None if time_s is None else time_s + 86_400 * (day.toordinal() if day else 0),
        number=int(series_number) if series_number else None,
    )
    person = Person(
        id=text("PatientID"),
        name=text("PatientName"),
        birth_date=text("PatientBirthDate"),
        accession=text("AccessionNumber"),
        is_pseudonym=text("PatientIdentityRemoved") == "YES",
    )
    study_date = _date(text("StudyDate", "SeriesDate", "AcquisitionDate"))
    return Header(
        acquisition,
        person,
        text("SeriesInstanceUID"),
        text("StudyInstanceUID"),
        study_date,
        _seconds(text("StudyTime")),
    )


def _read_up_to(
    last_tag: int, source: Source, file: str, start: bytes, tags: Sequence[Any] | None = None
) -> tuple["Dataset", bool]:
    """The header up to `last_tag`, and whether the file goes on after it. More is read only if `start` ends first."""
    from pydicom.filereader import read_partial

    limit, passed = START_BYTES, False

    def is_past(tag: int, *_: Any) -> bool:
        nonlocal passed
        passed = int.__gt__(tag, last_tag)  # pydicom's own comparison is slow
        return passed

    while True:
        is_all = len(start) < limit or limit >= (MAX_START_BYTES if tags else MAX_HEADER_BYTES)
        with suppress(*([] if is_all else [Exception])):  # a header that is cut short fails in many ways
            dataset = read_partial(io.BytesIO(start), is_past, force=True, specific_tags=tags and list(tags))  # type: ignore[arg-type]
            if passed or is_all:
                return dataset, passed
        limit *= 16
        start = source.read(file, limit)


@contextmanager
def _damaged() -> Iterator[None]:
    try:
        yield
    except (InputError, OutageError):
        raise
    except Exception:  # pydicom's errors are of many types, and may quote the header
        raise InputError(f"a DICOM file has a damaged header. {COPY_AGAIN}") from None


@functools.lru_cache(maxsize=1024)
def _numbers(value: bytes) -> tuple[float, ...]:
    try:
        numbers = tuple(map(float, value.strip(b"\0 ").split(b"\\")))
    except ValueError:
        return ()
    return numbers if all(map(math.isfinite, numbers)) else ()


def _date(text: str) -> date | None:
    try:
        return date.fromisoformat(text.replace(".", ""))
    except ValueError:
        return None


def _seconds(text: str) -> float | None:
    match = re.match(r"(\d\d)(\d\d)(\d\d)?", text.replace(":", ""))
    return 3600 * int(match[1]) + 60 * int(match[2]) + int(match[3] or 0) if match else None
