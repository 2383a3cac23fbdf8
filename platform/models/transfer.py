"""Start a network from the weights of another, which may have other sequences and other outputs."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from omtseg.models.assembly import Network, Weights, build_part
from omtseg.models.channels import Channels
from omtseg.models.phase import Phase

_BACKGROUND = "background"


def transfer(weights: Weights, source: Phase, network: Network, target: Phase) -> list[str]:
    """Copy into `network` every weight that still applies, and describe those that are new.

    Inputs are matched by their sequences' names, and outputs by their regions' or classes'. A new sequence starts with
    zero weights, so that it changes nothing until it is learned. A new output keeps its random start.
    """
    old_sequences, sequences = source.inputs, target.inputs
    same_region = {own.casefold(): theirs.casefold() for own, theirs in target.task.shared_regions(source.task).items()}
    old_parts = [_output_names(channels, {}) for channels in source.channels_by_part]
    new: list[str] = []
    for part, channels in zip(network.parts, target.channels_by_part, strict=True):
        outputs = _output_names(channels, same_region)
        origin = old_parts.index(outputs) if outputs in old_parts else 0
        input_axes, output_axes = _dependent_axes(target, len(sequences), len(outputs))
        state = part.state_dict()
        for name, tensor in state.items():
            old = weights.get(f"parts.{origin}.{name}")
            layer = name if len(network.parts) == 1 else f"{name} of {channels.names[0]}"
            if old is not None and name in input_axes:
                old = _matched(old, input_axes[name], old_sequences, sequences, _silent(tensor, input_axes[name]))
            if old is not None and name in output_axes:
                old = _matched(old, output_axes[name], old_parts[origin], outputs, tensor)
            if old is None or old.shape != tensor.shape:
                new.append(layer)
                continue
            state[name] = old
            added = [sequence for sequence in sequences if name in input_axes and sequence not in old_sequences]
            shown = (_BACKGROUND,) * channels.exclusive + channels.names
            added += [
                word
                for word, key in zip(shown, outputs, strict=True)
                if name in output_axes and key not in old_parts[origin]
            ]
            if added:
                new.append(f"{layer} for {' and '.join(added)}")
        part.load_state_dict(state)
    return new


def _output_names(channels: Channels, aliases: Mapping[str, str]) -> tuple[str, ...]:
    names = (aliases.get(name.casefold(), name.casefold()) for name in channels.names)
    return (_BACKGROUND,) * channels.exclusive + tuple(names)


def _dependent_axes(phase: Phase, inputs: int, outputs: int) -> tuple[dict[str, int], dict[str, int]]:
    """Each tensor's axis with an entry for each input, and that for each output. Any network shows them by growing."""

    def shapes(in_channels: int, out_channels: int) -> dict[str, torch.Size]:
        with torch.random.fork_rng(devices=[]):
            part = build_part(phase.network, in_channels, out_channels)
        return {name: tensor.shape for name, tensor in part.state_dict().items()}

    usual = shapes(inputs, outputs)

    def grown(larger: dict[str, torch.Size], count: int) -> dict[str, int]:
        return {
            name: axis
            for name, shape in usual.items()
            for axis, (size, more) in enumerate(zip(shape, larger.get(name, shape), strict=True))
            if (size, more) == (count, count + 1)
        }

    return grown(shapes(inputs + 1, outputs), inputs), grown(shapes(inputs, outputs + 1), outputs)


def _silent(tensor: Tensor, axis: int) -> Tensor:
    """Zeros for a kernel's input axis. A norm's scale for a new input keeps its start, or it would never learn."""
    return torch.zeros_like(tensor) if axis == 1 else tensor


def _matched(old: Tensor, axis: int, old_names: Sequence[str], names: Sequence[str], start: Tensor) -> Tensor | None:
    """`old` with its entries along `axis` in the order of `names`, and those of `start` where it has none."""
    if old.shape[axis] != len(old_names):
        return None
    entries = [
        old.select(axis, old_names.index(name)) if name in old_names else start.select(axis, place).to(old.device)
        for place, name in enumerate(names)
    ]
    return torch.stack(entries, axis) if len({entry.shape for entry in entries}) == 1 else None
