"""NIfTI files in and out, quickly and within a memory bound that the header is checked against first."""

import gzip
import hashlib
import io
import json
import logging
import math
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import deflate
import numpy as np
from nibabel.nifti1 import Nifti1Extension, Nifti1Extensions, Nifti1Header
from nibabel.nifti2 import Nifti2Header
from nibabel.spatialimages import HeaderDataError
from numpy.typing import NDArray

from omtseg import storage
from omtseg.config.schemes import CUSTOM, SCHEMES
from omtseg.config.task import Task
from omtseg.errors import InputError

MAX_VOXELS = 1024 * 1024 * 512
MAX_VOLUMES = 8
WHOLE_FILE_BYTES = 1 << 30
_MAX_HEADER_BYTES = 64 << 20
_START_BYTES = 1 << 17
_NOTED_HEADER_BYTES = 16384
_PADDING_BYTES = 1 << 20  # some writers leave bytes after the voxels
_BEST_DEFLATE_RATIO = 1032
_GZIP = b"\x1f\x8b"
COPY_AGAIN = "Copy or download it again."
_GEOMETRY_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z"),
)
_QUIET = logging.Logger("nibabel's header repairs", logging.CRITICAL + 1)


@dataclass(frozen=True)
class Nifti:
    """One file. `stored` is (I, J, K, volumes) in the file's own type, axes and Fortran order, not yet scaled."""

    path: str
    header: Nifti1Header
    stored: NDArray[Any]
    slope: float
    intercept: float
    extensions: bytes
    scheme: Task | None = None  # of the stored values, where the file itself names its labels

    def scaled(self, stored: NDArray[Any]) -> NDArray[Any]:
        """The values that a part of `stored` stands for."""
        return stored if (self.slope, self.intercept) == (1, 0) else stored * self.slope + self.intercept

    def note(self) -> tuple[dict[str, Any] | None, str | None]:
        """The note and the digest that `encode` stored, if it wrote this file."""
        try:
            swapped = not self.header.structarr.dtype.isnative
            file = io.BytesIO(self.extensions)
            for extension in Nifti1Extensions.from_fileobj(file, len(self.extensions), swapped):  # type: ignore[no-untyped-call]
                if extension.content.startswith(b'{"omtseg": {'):
                    content = json.loads(extension.content)
                    return content["omtseg"], content.get("digest")
        except (HeaderDataError, ValueError, RecursionError):
            pass  # other programs' extensions are often malformed, and do not affect the voxels
        return None, None

    def digest(self) -> str:
        return _digest(self.header, self.scaled(self.stored))


def read(path: str) -> Nifti:
    """Read a .nii or .nii.gz file, NIfTI-1 or NIfTI-2. Every fault is an InputError that names the file."""
    with explained(path):
        header, shape, offset = _layout(path, storage.read_bytes(path, _START_BYTES))
        dtype = header.get_data_dtype()
        slope, intercept = header.get_slope_inter()
        content = _unpack(path, offset + math.prod(shape) * dtype.itemsize)
    stored = np.ndarray(shape, dtype, content, offset, order="F")
    extensions = bytes(content[header.single_vox_offset : offset]) if content[header.sizeof_hdr] else b""
    return Nifti(path, header, stored, slope or 1.0, intercept or 0.0, extensions)


def read_header_bytes(path: str) -> bytes:
    """The start of a .nii.gz, unpacked: enough for a mask's header with its note. Raises zlib.error."""
    return zlib.decompressobj(wbits=31).decompress(storage.read_bytes(path, _NOTED_HEADER_BYTES), _NOTED_HEADER_BYTES)


def read_volumes(path: str, count: int) -> Iterator[Nifti] | None:
    """The volumes of a large 4D .nii.gz, each unpacked into the memory of the last. None for any other file.

    Unpacking in one go, as `read` does, is over twice as quick, but four sequences at 0.3 mm would take 5 GB.
    """
    with explained(path):
        start = storage.read_bytes(path, _START_BYTES)
        header, shape, offset = _layout(path, start)
    size = math.prod(shape) * header.get_data_dtype().itemsize
    if start.startswith(_GZIP) and shape[3] == count and size > WHOLE_FILE_BYTES:
        return _unpack_volumes(path, header, shape, offset)
    return None


def _unpack_volumes(path: str, header: Nifti1Header, shape: tuple[int, ...], offset: int) -> Iterator[Nifti]:
    with explained(path):
        slope, intercept = header.get_slope_inter()
        stored = np.empty((*shape[:3], 1), header.get_data_dtype(), order="F")
        packed = storage.read_bytes(path, offset + _PADDING_BYTES + stored.nbytes * shape[3] * 9 // 8)
        with gzip.GzipFile(fileobj=io.BytesIO(packed)) as file:
            file.seek(offset)
            for _ in range(shape[3]):
                for plane in stored.T[0]:
                    if file.readinto(plane.view(np.uint8).data) < plane.nbytes:
                        raise EOFError
                yield Nifti(path, header, stored, slope or 1.0, intercept or 0.0, extensions=b"")
            file.read(_PADDING_BYTES)  # to the end, where the checksum is verified


@contextmanager
def explained(path: str) -> Iterator[None]:
    """Turn the faults of reading an image into InputErrors that name it."""
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"{path} does not exist, or is a broken link. Restore it or correct the path.") from None
    except (HeaderDataError, ValueError, OverflowError, KeyError) as error:
        raise InputError(f"{path} has a damaged header ({error}). {COPY_AGAIN}") from None
    except EOFError:
        raise InputError(f"{path} is truncated: it ends before its last voxel. {COPY_AGAIN}") from None
    except (zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is corrupt or truncated: it cannot be unpacked ({error}). {COPY_AGAIN}") from None
    except MemoryError:
        raise InputError(f"{path} is too large for this machine's memory. Resample it to about 1 mm.") from None


def no_voxel_size(path: str) -> InputError:
    return InputError(
        f"{path} does not state its voxel size: the header has none, 0 or NaN. "
        "Convert it again from its source, or copy the header of a scan on the same grid."
    )


def spans_space(affine: NDArray[Any]) -> bool:
    """Whether the matrix is finite, and its three axes are neither zero nor nearly in one plane."""
    axes = affine[:3, :3]
    return bool(np.isfinite(affine).all() and abs(np.linalg.det(axes)) > 0.1 * np.linalg.norm(axes, axis=0).prod())


def encode(voxels: NDArray[Any], like: Nifti1Header, note: dict[str, Any] | None = None) -> bytes:
    """A .nii.gz of `voxels`, (I, J, K) or (I, J, K, C), with the geometry of the header `like`."""
    header = _header_like(like, voxels.shape, voxels.dtype)
    stored = np.asfortranarray(voxels, header.get_data_dtype())
    if note is not None:
        content = json.dumps({"omtseg": note, "digest": _digest(header, stored)})
        header.extensions.append(Nifti1Extension("comment", content.encode()))
        if "labels" in note and "row" in note:  # ITK drops extensions, and keeps this field
            scheme = note["labels"] if note["labels"] in SCHEMES else CUSTOM  # another name says nothing by itself
            header["descrip"] = f"omtseg labels={scheme} trained_on={int(bool(note['row'].get('trained_on')))}"
    file = io.BytesIO()
    header.write_to(file)
    file.seek(header.get_data_offset())
    file.write(stored.T.data)
    # Masks pack well at little cost. Floats hardly pack at any cost.
    return bytes(deflate.gzip_compress(file.getbuffer(), 4 if voxels.itemsize == 1 else 1))


def encode_planes(planes: Iterable[NDArray[np.float32]], shape: tuple[int, ...], like: Nifti1Header) -> bytes:
    """As `encode`, for floats too many to hold at once. `planes` are (I, J), in the order of the file."""
    header = _header_like(like, shape, np.dtype(np.float32))
    packed = io.BytesIO()
    with gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=1, mtime=0) as file:
        header.write_to(file)
        file.seek(header.get_data_offset())
        for plane in planes:
            file.write(plane.tobytes("F"))
    return packed.getvalue()


def _header_like(like: Nifti1Header, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Nifti1Header:
    """A new header with only the geometry of `like`, whose other fields may name the patient."""
    header = type(like)()
    header.set_data_dtype(dtype)
    header.set_data_shape(shape)
    header.set_slope_inter(1, 0)
    for field in _GEOMETRY_FIELDS:
        header[field] = like[field]
    header["pixdim"][:4] = like["pixdim"][:4]
    header["xyzt_units"] = like["xyzt_units"] % 8  # the higher bits are the unit of time
    return header


def _digest(header: Nifti1Header, voxels: NDArray[Any]) -> str:
    # Rounded, because the affine of a qform is computed, and its last bits may differ between machines.
    geometry = np.append(header.get_best_affine().round(4) + 0.0, voxels.shape[:3])
    hasher = hashlib.sha256(geometry.astype("<f8").tobytes())
    hasher.update(np.asfortranarray(voxels).T.data)
    return hasher.hexdigest()[:32]


def _layout(path: str, start: bytes) -> tuple[Nifti1Header, tuple[int, int, int, int], int]:
    """From a file's first bytes: its header, its shape, and the byte at which its voxels start."""
    header = _parse_header(path, start)
    shape = checked_shape(path, header.get_data_shape())
    if header.get_data_dtype().kind not in "iuf":
        raise InputError(f"{path} holds colour or complex voxels. Export it as real numbers.")
    offset = max(header.get_data_offset(), header.single_vox_offset)
    if offset > _MAX_HEADER_BYTES:
        raise HeaderDataError(f"its voxels start at byte {offset:,}")
    return header, shape, offset


def _parse_header(path: str, start: bytes) -> Nifti1Header:
    if not start:
        raise InputError(f"{path} is empty. {COPY_AGAIN}")
    if start.startswith(_GZIP):
        start = gzip.GzipFile(fileobj=io.BytesIO(start)).read(Nifti2Header.sizeof_hdr)
    for kind, magic in ((Nifti1Header, start[344:347] == b"n+1"), (Nifti2Header, start[4:7] == b"n+2")):
        if magic and len(start) >= kind.sizeof_hdr:
            header = kind(start[: kind.sizeof_hdr], check=False)  # type: ignore[no-untyped-call]
            _repair(header)
            return header
    raise InputError(f"{path} is not a NIfTI file, or is truncated. {COPY_AGAIN} DICOM needs converting (dcm2niix).")


def _repair(header: Nifti1Header) -> None:
    """Mend what has only one possible meaning. A voxel size that nothing states stays 0, for `Grid.of` to refuse."""
    with np.errstate(all="ignore"):
        sizes = np.nan_to_num(np.abs(header["pixdim"][1:4]), posinf=0)
        header.check_fix(logger=_QUIET)
        sform = header.get_sform()
        if header["qform_code"] and not spans_space(sform):
            header["sform_code"] = 0
        if not sizes.all():
            header["pixdim"][1:4] = np.linalg.norm(sform[:3, :3], axis=0) if header["sform_code"] else sizes
    if not np.isfinite(header["scl_inter"]):
        header["scl_inter"] = 0


def checked_shape(path: str, shape: tuple[int, ...]) -> tuple[int, int, int, int]:
    """A header's shape as (I, J, K, volumes), if it is within the limits."""
    described = "×".join(map(str, shape))
    if len(shape) < 3 or min(shape[:3]) < 2 or min(shape) < 1 or sum(size > 1 for size in shape[3:]) > 1:
        raise InputError(f"{path} has the shape {described}, which is not a 3D volume. Supply the whole scan.")
    volumes = math.prod(shape[3:])
    if math.prod(shape[:3]) > MAX_VOXELS:
        raise InputError(
            f"{path} is too large: its header says {described}, and the limit is {MAX_VOXELS:,} voxels "
            "(1024×1024×512). If the header is right, resample the scan to about 1 mm."
        )
    if volumes > MAX_VOLUMES:
        raise InputError(
            f"{path} has the shape {described}: {volumes} volumes, and the limit is {MAX_VOLUMES}. "
            "Store one sequence in each file, or the sequences along the last axis."
        )
    return shape[0], shape[1], shape[2], volumes


def _unpack(path: str, size: int) -> bytes | bytearray:
    """The file's first `size` bytes or a few more, never holding much more than that."""
    room = size + _PADDING_BYTES
    content: bytes | bytearray = storage.read_bytes(path, room + size // 8)
    if content.startswith(_GZIP):
        packed = content
        if size > len(packed) * _BEST_DEFLATE_RATIO:
            raise EOFError
        try:
            content = deflate.gzip_decompress(packed, room)
        except deflate.DeflateError:
            content = b""
        if len(content) < size:
            # libdeflate stops after one gzip member (bgzip writes many), and does not say why it fails. zlib does both.
            content = gzip.GzipFile(fileobj=io.BytesIO(packed)).read(room + 1)
    if len(content) < size:
        raise EOFError
    if len(content) > room:
        raise InputError(f"{path} is too large: it holds far more than its header's {size:,} bytes. {COPY_AGAIN}")
    return content
