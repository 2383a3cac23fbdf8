"""Tensors and a JSON note in one safetensors file. Nothing here loads a pickle."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from omtseg import storage
from omtseg.errors import InputError

_NOTE = "note.json"


def encode(groups: Mapping[str, Mapping[str, Tensor]], note: Any = None) -> bytes:
    """Named groups of tensors, stored as `group/name`."""
    tensors = {
        f"{group}/{name}": tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for group, members in groups.items()
        for name, tensor in members.items()
    }
    tensors[_NOTE] = torch.frombuffer(bytearray(json.dumps(note).encode()), dtype=torch.uint8)
    return safetensors.torch.save(tensors)


def decode(data: bytes, path: str) -> tuple[dict[str, dict[str, Tensor]], Any]:
    try:
        tensors = safetensors.torch.load(data)
        note = json.loads(tensors.pop(_NOTE).numpy().tobytes())
        groups: dict[str, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            group, name = key.split("/", 1)
            groups.setdefault(group, {})[name] = tensor
    except (SafetensorError, KeyError, ValueError) as error:
        raise InputError(f"{path} is damaged ({error}). Copy it again from its source.") from None
    return groups, note


def are_finite(tensors: Mapping[str, Tensor]) -> bool:
    return not tensors or bool(torch.stack([tensor.isfinite().all() for tensor in tensors.values()]).all())


def file_name(data: bytes) -> str:
    """A name that only these bytes have, so that two writers never mix their files."""
    return f"weights-{hashlib.sha256(data).hexdigest()[:20]}.safetensors"


def is_whole(path: str) -> bool:
    """Whether a file named by `file_name` is there, and unchanged."""
    try:
        return file_name(storage.read_bytes(path)) == storage.name(path)
    except FileNotFoundError:
        return False


def read(path: str) -> dict[str, dict[str, Tensor]]:
    """The groups in a file named by `file_name`, checked against that name."""
    try:
        data = storage.read_bytes(path)
    except FileNotFoundError:
        raise InputError(f"{path} is missing. Copy the whole folder again from its source.") from None
    if file_name(data) != storage.name(path):
        raise InputError(f"{path} was cut short or changed after it was written. Copy it again from its source.")
    groups = decode(data, path)[0]
    if not all(map(are_finite, groups.values())):
        raise InputError(f"{path} holds weights that are not numbers: its training diverged. Train it again.")
    return groups
