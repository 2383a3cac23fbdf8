"""An unfinished network's saved state. Two files take turns, so a damaged one costs a minute and not the training."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from omtseg import storage
from omtseg.errors import InputError
from omtseg.models import weights

FORMAT = 2  # format 1 has no checksum


@dataclass(frozen=True)
class Checkpoint:
    step: int
    tensors: Mapping[str, Mapping[str, Tensor]]  # by group and name
    values: dict[str, Any]  # the rest of the state, as JSON


class Checkpoints:
    """The checkpoints of one network. `damaged` lists the files that `latest` had to pass over."""

    def __init__(self, path: str) -> None:
        self.paths = (path, f"{path.removesuffix('.safetensors')}.second.safetensors")
        self.damaged: list[str] = []
        self._turn = 0

    def latest(self) -> Checkpoint | None:
        newest = None
        for turn, path in enumerate(self.paths):
            with suppress(FileNotFoundError):
                found = _decode(storage.read_bytes(path), path)
                if found is None:
                    self.damaged.append(path)
                elif newest is None or found.step > newest.step:
                    newest, self._turn = found, 1 - turn
        return newest

    def save(self, checkpoint: Checkpoint) -> None:
        note = {**checkpoint.values, "format": FORMAT, "checksum": _checksum(checkpoint.tensors, checkpoint.values)}
        storage.write_bytes(self.paths[self._turn], weights.encode(checkpoint.tensors, note))
        self._turn = 1 - self._turn

    def remove(self) -> None:
        for path in self.paths:
            storage.remove(path)


def _decode(data: bytes, path: str) -> Checkpoint | None:
    """None for a file that was cut short or altered."""
    try:
        tensors, values = weights.decode(data, path)
        version, checksum, step = values.pop("format"), values.pop("checksum", None), values["progress"]["step"]
    except (InputError, KeyError):
        return None
    if version > FORMAT:
        raise InputError(
            f"{path} has checkpoint format {version}, and this omtseg reads up to {FORMAT}. Upgrade omtseg."
        )
    if version == 1 and checksum is None:
        whole = all(map(weights.are_finite, tensors.values()))
    else:
        whole = checksum == _checksum(tensors, values)
    return Checkpoint(step, tensors, values) if whole else None


def _checksum(tensors: Mapping[str, Mapping[str, Tensor]], values: Mapping[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(values, sort_keys=True).encode())
    for group, members in sorted(tensors.items()):
        for name, tensor in sorted(members.items()):
            digest.update(f"{group}/{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
            digest.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()
