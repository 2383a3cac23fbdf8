"""Shards: one Parquet file a case. Its first row is the scan, and each further row is one map of it.

The column `tensors` holds a row's named arrays as safetensors bytes, and `gamma` a map's γ. The file's metadata holds
the format version. An int16 array is stored as its low bytes and then its high bytes, which pack far better apart.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from omtseg import storage
from omtseg.errors import InputError

FORMAT = 2
_VERSION_KEY = b"omtseg_shard_format"
_SCHEMA = pa.schema([("gamma", pa.float32()), ("tensors", pa.large_binary())], {_VERSION_KEY: str(FORMAT)})

_BYTES = ".bytes"

Row = Mapping[str, Tensor]


class DamagedShardError(InputError):
    """A shard was cut short or altered after it was written."""


def write_shard(path: str, rows: Iterable[tuple[float, Row]]) -> None:
    """Write (γ, row) pairs. The file appears whole or not at all."""
    sink = pa.BufferOutputStream()
    options = {"use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
    with pq.ParquetWriter(sink, _SCHEMA, compression="zstd", compression_level=1, **options) as writer:
        for gamma, row in rows:
            data = safetensors.torch.save(dict(_split(name, tensor.cpu().contiguous()) for name, tensor in row.items()))
            writer.write_table(pa.table([[gamma], [data]], schema=_SCHEMA))
    storage.write_bytes(path, memoryview(sink.getvalue()))


def read_shard(path: str) -> list[Row]:
    """Every row. Those of format 1 are finished samples."""
    with _opened(path) as file:
        return [_row(file, index) for index in range(max(file.num_row_groups, 1))]


def is_whole(path: str) -> bool:
    """Whether every row of a shard can be read and matches its checksum. This reads the whole file."""
    try:
        return bool(read_shard(path))
    except (DamagedShardError, FileNotFoundError):
        return False


@contextmanager
def _opened(path: str) -> Iterator[pq.ParquetFile]:
    source = pa.BufferReader(storage.read_bytes(path)) if storage.is_remote(path) else pa.memory_map(path)
    try:
        with pq.ParquetFile(source, page_checksum_verification=True) as file:
            version = (file.schema_arrow.metadata or {})[_VERSION_KEY]
            if int(version) > FORMAT:
                raise InputError(
                    f"{path} has shard format {int(version)}, and this omtseg reads up to {FORMAT}. Upgrade omtseg."
                )
            yield file
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError, LookupError, SafetensorError) as error:
        raise DamagedShardError(f"{path} is damaged ({error}). Run the command again to rebuild it.") from None


def _row(file: pq.ParquetFile, index: int) -> dict[str, Tensor]:
    row = file.read_row_group(index, ["tensors"], use_threads=False)
    sample = safetensors.torch.load(row["tensors"][0].as_py())
    return (
        _from_format_1(sample)
        if int(file.schema_arrow.metadata[_VERSION_KEY]) == 1
        else dict(map(_joined, sample.items()))
    )


def _split(name: str, tensor: Tensor) -> tuple[str, Tensor]:
    if tensor.dtype != torch.int16:
        return name, tensor
    return name + _BYTES, torch.stack([(tensor & 255).byte(), (tensor >> 8).byte()])


def _joined(item: tuple[str, Tensor]) -> tuple[str, Tensor]:
    name, tensor = item
    if not name.endswith(_BYTES):
        return item
    low, high = tensor.numpy()  # NumPy, as reading threads must not each start a team of PyTorch's
    whole = np.left_shift(high, 8, dtype=np.uint16)
    return name.removesuffix(_BYTES), torch.from_numpy(np.bitwise_or(whole, low, out=whole).view(np.int16))


def _from_format_1(sample: dict[str, Tensor]) -> dict[str, Tensor]:
    """Its `depth` is the class index of BraTS's three tissues, and it counts voxels by their nested regions."""
    if "depth" in sample:
        sample["labels"] = sample.pop("depth")
    if "region_voxels" in sample:
        nested = sample.pop("region_voxels")
        sample["class_voxels"] = -nested.diff(append=nested.new_zeros(1))
    return sample
