"""NRRD and MetaImage files, read by SimpleITK once their headers have passed the limits."""

import math
import os
import re
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from nibabel.nifti1 import Nifti1Header
from numpy.typing import NDArray

from omtseg import storage
from omtseg.config.task import Task
from omtseg.data.images import nifti, segments
from omtseg.errors import InputError

_NRRD_SUFFIXES = (".nrrd", ".nhdr")
SUFFIXES = (*_NRRD_SUFFIXES, ".mha", ".mhd")
_MAX_HEADER_BYTES = 1 << 20
_LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
_NRRD_END = re.compile(rb"\r?\n\r?\n")
_META_END = re.compile(rb"^[ \t]*ElementDataFile\b.*\n?", re.MULTILINE)
_DATA_FILE = re.compile(
    r"(?:^|(?<=\r))[ \t\v\f]*(?:data ?file|ElementDataFile)\b[ \t:=]*([^\r\n]*)", re.I | re.MULTILINE
)
_PACKED = re.compile(r"^[ \t]*(?:encoding: *gz|CompressedData *= *[t1])", re.I | re.M)
_SKIPS = re.compile(r"^[ \t]*(?:line ?skip:|HeaderSize *=) *[1-9]", re.I | re.M)
_CHUNK_BYTES = 1 << 16
_VOXEL_SIZES = re.compile(r"^[ \t]*(?:space ?directions|spacings|ElementSpacing|ElementSize)\s*[:=](.*)", re.I | re.M)


def read(path: str, task: Task | None = None) -> nifti.Nifti:
    """The file as if it were NIfTI: the same voxel order, with its geometry turned from ITK's LPS to RAS.

    Slicer's segments are matched by name to the classes of `task`, or else to the tissues of a glioma.
    """
    import SimpleITK  # takes a fifth of a second

    reader: Any = SimpleITK.ImageFileReader()
    reader.SetImageIO("NrrdImageIO" if _is_nrrd(path) else "MetaImageIO")
    with nifti.explained(path):
        text = _header_text(path)
        sources = (path, *_named_files(path, text))
        with _local_folder(path) as folder, _itk_explained(path):
            reader.SetFileName(os.path.join(folder, storage.name(path)))
            _fetch(sources, folder, _MAX_HEADER_BYTES)
            reader.ReadImageInformation()
            shape = nifti.checked_shape(path, _shape(reader))
            if "complex" in SimpleITK.GetPixelIDValueAsString(reader.GetPixelID()):
                raise InputError(f"{path} holds complex voxels. Export it as real numbers.")
            limit_bytes = _MAX_HEADER_BYTES + 9 * math.prod(shape)  # 8 bytes a voxel, and room for packing
            _fetch(sources, folder, limit_bytes)
            image = reader.Execute()
            voxels = np.asarray(_Voxels(image, SimpleITK.GetArrayViewFromImage(image)))
            if _PACKED.search(text) and not _SKIPS.search(text):
                content = storage.read_bytes(os.path.join(folder, storage.name(sources[-1])), limit_bytes)
                _check_stream(memoryview(content)[0 if sources[1:] else len(os.fsencode(text)) :], voxels.nbytes)
    stored = voxels.transpose(2, 1, 0, 3) if reader.GetNumberOfComponents() > 1 else voxels.T.reshape(shape, order="F")
    file = nifti.Nifti(path, _header(reader, stored, text), stored, slope=1.0, intercept=0.0, extensions=b"")
    fields = {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}
    if drawn := segments.listed(fields, path):
        labels, scheme = segments.merge(stored, drawn, path, task)
        file.header.set_data_shape(labels.shape)
        return replace(file, stored=labels[..., None], scheme=scheme)
    return file


def data_files(path: str) -> tuple[str, ...]:
    """The file of voxels that a detached header names, if any."""
    with nifti.explained(path):
        return _named_files(path, _header_text(path))


class _Voxels:
    """Keeps an ITK image alive for as long as an array views its memory, which saves a copy."""

    def __init__(self, image: Any, view: NDArray[Any]) -> None:
        self.image = image
        self.__array_interface__ = view.__array_interface__


def _is_nrrd(path: str) -> bool:
    return path.lower().endswith(_NRRD_SUFFIXES)


def _header_text(path: str) -> str:
    start = storage.read_bytes(path, _MAX_HEADER_BYTES)
    if end := (_NRRD_END if _is_nrrd(path) else _META_END).search(start):
        return os.fsdecode(start[: end.end()])
    if _is_nrrd(path) and 0 < len(start) < _MAX_HEADER_BYTES:
        return os.fsdecode(start)  # a detached header needs no blank line
    raise InputError(
        f"{path} has no complete header in its first {_MAX_HEADER_BYTES:,} bytes, so it is empty, truncated or in "
        f"another format. {nifti.COPY_AGAIN}"
    )


def _named_files(path: str, text: str) -> tuple[str, ...]:
    """ITK would open any path that a header names, and so let one file pass another on the machine off as a scan."""
    names = [name.strip().removeprefix("./") for name in _DATA_FILE.findall(text)]
    names = [name for name in names if _is_nrrd(path) or name not in ("LOCAL", "Local", "local")]
    for name in names:
        if name in ("", "-", ".", "..") or name.startswith(("LIST", "~")) or re.search(r"[/\\%:\0]", name):
            raise InputError(
                f"{path} keeps its voxels in {name!r}, and a header may only name one file beside it. "
                "Save the image as a single .nrrd or .mha file."
            )
        if not storage.exists(storage.join(storage.parent(path), name)):
            raise InputError(f"{path} keeps its voxels in {name!r}, which is not beside it. Copy that file too.")
    return tuple(storage.join(storage.parent(path), name) for name in names)


@contextmanager
def _local_folder(path: str) -> Iterator[str]:
    """Where ITK, which reads only from a disk, is to find the file."""
    if storage.is_remote(path):
        with tempfile.TemporaryDirectory(prefix="omtseg-") as folder:
            yield folder
    else:
        yield storage.parent(path)


def _fetch(sources: tuple[str, ...], folder: str, limit_bytes: int) -> None:
    for source in filter(storage.is_remote, sources):
        storage.write_bytes(os.path.join(folder, storage.name(source)), storage.read_bytes(source, limit_bytes))


@contextmanager
def _itk_explained(path: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if re.search("allocate|bad_alloc", str(error)):
            raise MemoryError from None
        if "Refusing to change spacing" in str(error):
            raise nifti.no_voxel_size(path) from None
        cause = str(error).strip().splitlines()[-1]
        raise InputError(f"{path} is corrupt or truncated: ITK cannot read it ({cause}). {nifti.COPY_AGAIN}") from None


def _check_stream(packed: memoryview, size_bytes: int) -> None:
    """ITK ignores the checksum of packed voxels, and for MetaImage even their end, and returns what memory held."""
    unpacker, total = zlib.decompressobj(32 + zlib.MAX_WBITS), 0  # gzip or zlib, by its first bytes
    for start in range(0, len(packed), _CHUNK_BYTES):
        chunk = bytes(packed[start : start + _CHUNK_BYTES])
        while chunk:
            if unpacker.eof:  # gzip may have several members
                unpacker = zlib.decompressobj(32 + zlib.MAX_WBITS)
            total += len(unpacker.decompress(chunk))
            chunk = unpacker.unused_data
            if total > size_bytes + _MAX_HEADER_BYTES:
                raise zlib.error("it holds far more than its header says")
            if unpacker.eof and total >= size_bytes:
                return
    raise EOFError


def _shape(reader: Any) -> tuple[int, ...]:
    return (*reader.GetSize(), reader.GetNumberOfComponents()) if reader.GetDimension() >= 3 else reader.GetSize()


def _header(reader: Any, stored: NDArray[Any], text: str) -> Nifti1Header:
    dimensions = reader.GetDimension()
    voxel_to_lps = np.eye(4)
    voxel_to_lps[:3, :3] = (np.reshape(reader.GetDirection(), (dimensions, dimensions)) * reader.GetSpacing())[:3, :3]
    voxel_to_lps[:3, 3] = reader.GetOrigin()[:3]
    header = Nifti1Header()
    header.set_data_shape(stored.shape[:3])
    header.set_xyzt_units("mm")
    if _states_voxel_size(text) and nifti.spans_space(voxel_to_lps):
        header.set_qform(_LPS_TO_RAS @ voxel_to_lps, "scanner")
        header.set_sform(_LPS_TO_RAS @ voxel_to_lps, "scanner")
    else:
        header["pixdim"][1:4] = 0
    return header


def _states_voxel_size(text: str) -> bool:
    """ITK puts 1 mm in the place of a size that is missing, zero or NaN."""
    for line in _VOXEL_SIZES.findall(text):
        axes = re.findall(r"\(([^)]*)\)", line) or line.split()
        if sum(bool(re.search("[1-9]", axis)) and "nan" not in axis.lower() for axis in axes) >= 3:
            return True
    return False
