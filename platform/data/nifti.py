"""NIfTI files in and out, quickly and within a memory bound that the header is checked against first."""

import gzip
import hashlib
import io
import json
import logging
import math
import zlib
from dataclasses import dataclass
from typing import Any

import deflate
import numpy as np
from nibabel.nifti1 import Nifti1Extension, Nifti1Extensions, Nifti1Header
from nibabel.nifti2 import Nifti2Header
from nibabel.spatialimages import HeaderDataError
from numpy.typing import NDArray

from omtseg.data import storage
from omtseg.errors import InputError

MAX_VOXELS = 1024 * 1024 * 512
MAX_VOLUMES = 8
_MAX_HEADER_BYTES = 64 << 20
_START_BYTES = 1 << 17
_PADDING_BYTES = 1 << 20  # some writers leave bytes after the voxels
_BEST_DEFLATE_RATIO = 1032
_GZIP = b"\x1f\x8b"
_COPY_AGAIN = "Copy or download it again."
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
    try:
        header = _parse_header(path, storage.read_bytes(path, _START_BYTES))
        shape = _checked_shape(path, header)
        dtype = header.get_data_dtype()
        offset = max(header.get_data_offset(), header.single_vox_offset)
        if offset > _MAX_HEADER_BYTES:
            raise HeaderDataError(f"its voxels start at byte {offset:,}")
        slope, intercept = header.get_slope_inter()
        content = _unpack(path, offset + math.prod(shape) * dtype.itemsize)
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"{path} does not exist, or is a broken link. Restore it or correct the path.") from None
    except (HeaderDataError, ValueError, OverflowError, KeyError) as error:
        raise InputError(f"{path} has a damaged NIfTI header ({error}). {_COPY_AGAIN}") from None
    except EOFError:
        raise InputError(f"{path} is truncated: it ends before its last voxel. {_COPY_AGAIN}") from None
    except (zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is corrupt or truncated: it cannot be unpacked ({error}). {_COPY_AGAIN}") from None
    except MemoryError:
        raise InputError(f"{path} is too large for this machine's memory. Resample it to about 1 mm.") from None
    stored = np.ndarray(shape, dtype, content, offset, order="F")
    extensions = bytes(content[header.single_vox_offset : offset]) if content[header.sizeof_hdr] else b""
    return Nifti(path, header, stored, slope or 1.0, intercept or 0.0, extensions)


def encode(voxels: NDArray[Any], like: Nifti1Header, note: dict[str, Any] | None = None) -> bytes:
    """A .nii.gz of `voxels`, (I, J, K) or (I, J, K, C), with the geometry of the header `like`."""
    header = type(like)(like.binaryblock, check=False)
    header.set_data_dtype(voxels.dtype)
    header.set_data_shape(voxels.shape)
    header.set_slope_inter(1, 0)
    header.set_intent("none")
    header["cal_min"] = header["cal_max"] = header["vox_offset"] = 0
    stored = np.asfortranarray(voxels, header.get_data_dtype())
    if note is not None:
        content = json.dumps({"omtseg": note, "digest": _digest(header, stored)})
        header.extensions.append(Nifti1Extension("comment", content.encode()))
    file = io.BytesIO()
    header.write_to(file)
    file.seek(header.get_data_offset())
    file.write(stored.T.data)
    # Masks pack well at little cost. Floats hardly pack at any cost.
    return bytes(deflate.gzip_compress(file.getbuffer(), 4 if voxels.itemsize == 1 else 1))


def _digest(header: Nifti1Header, voxels: NDArray[Any]) -> str:
    # Rounded, because the affine of a qform is computed, and its last bits may differ between machines.
    geometry = np.append(header.get_best_affine().round(4) + 0.0, voxels.shape[:3])
    hasher = hashlib.sha256(geometry.astype("<f8").tobytes())
    hasher.update(np.asfortranarray(voxels).T.data)
    return hasher.hexdigest()[:32]


def _parse_header(path: str, start: bytes) -> Nifti1Header:
    if not start:
        raise InputError(f"{path} is empty. {_COPY_AGAIN}")
    if start.startswith(_GZIP):
        start = gzip.GzipFile(fileobj=io.BytesIO(start)).read(Nifti2Header.sizeof_hdr)
    for kind, magic in ((Nifti1Header, start[344:347] == b"n+1"), (Nifti2Header, start[4:7] == b"n+2")):
        if magic and len(start) >= kind.sizeof_hdr:
            header = kind(start[: kind.sizeof_hdr], check=False)  # type: ignore[no-untyped-call]
            header.check_fix(logger=_QUIET)
            return header
    raise InputError(f"{path} is not a NIfTI file, or is truncated. {_COPY_AGAIN} DICOM needs converting (dcm2niix).")


def _checked_shape(path: str, header: Nifti1Header) -> tuple[int, int, int, int]:
    shape = header.get_data_shape()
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
    if header.get_data_dtype().kind not in "iuf":
        raise InputError(f"{path} holds colour or complex voxels. Export it as real numbers.")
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
        raise InputError(f"{path} is too large: it holds far more than its header's {size:,} bytes. {_COPY_AGAIN}")
    return content
