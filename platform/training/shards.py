"""Shards: one Parquet file a case, one row (and row group) a sample.

The column `tensors` holds a sample's named arrays as safetensors bytes, and `gamma` its γ. The file's metadata
holds the format version. Images are float16 with channels last, which is how the networks take them.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from omtseg import storage
from omtseg.errors import InputError

FORMAT = 2
_VERSION_KEY = b"omtseg_shard_format"
_SCHEMA = pa.schema([("gamma", pa.float32()), ("tensors", pa.large_binary())], {_VERSION_KEY: str(FORMAT)})

Sample = Mapping[str, Tensor]


class DamagedShardError(InputError):
    """A shard was cut short or altered after it was written."""


def write_shard(path: str, samples: Iterable[tuple[float, Sample]]) -> None:
    """Write (γ, sample) pairs. The file appears whole or not at all."""
    sink = pa.BufferOutputStream()
    options = {"use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
    with pq.ParquetWriter(sink, _SCHEMA, compression="zstd", compression_level=1, **options) as writer:
        for gamma, sample in samples:
            data = safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in sample.items()})
            writer.write_table(pa.table([[gamma], [data]], schema=_SCHEMA))
    storage.write_bytes(path, memoryview(sink.getvalue()))


def read_sample(path: str, index: int) -> dict[str, Tensor]:
    """Read one row of a shard. Indices wrap around."""
    with _opened(path) as file:
        return _row(file, index % file.num_row_groups)


def is_whole(path: str) -> bool:
    """Whether every row of a shard can be read and matches its checksum. This reads the whole file."""
    try:
        with _opened(path) as file:
            return all(_row(file, index) for index in range(file.num_row_groups))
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
    except (pa.ArrowException, OSError, ValueError, LookupError, ZeroDivisionError, SafetensorError) as error:
        raise DamagedShardError(f"{path} is damaged ({error}). Run the command again to rebuild it.") from None


def _row(file: pq.ParquetFile, index: int) -> dict[str, Tensor]:
    row = file.read_row_group(index, ["tensors"], use_threads=False)
    sample = safetensors.torch.load(row["tensors"][0].as_py())
    return _from_format_1(sample) if int(file.schema_arrow.metadata[_VERSION_KEY]) == 1 else sample


def _from_format_1(sample: dict[str, Tensor]) -> dict[str, Tensor]:
    """Its `depth` is the class index of BraTS's three tissues, and it counts voxels by their nested regions."""
    if "depth" in sample:
        sample["labels"] = sample.pop("depth")
    if "region_voxels" in sample:
        nested = sample.pop("region_voxels")
        sample["class_voxels"] = -nested.diff(append=nested.new_zeros(1))
    return sample
