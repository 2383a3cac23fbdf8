"""From a phase to a working network, and the refusal of settings that cannot work together."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from omtseg.config.schemes import GLIOMA
from omtseg.config.sequences import GLIOMA_SEQUENCES
from omtseg.config.settings import NetworkSettings, Settings
from omtseg.config.task import Task
from omtseg.errors import InputError
from omtseg.models.devices import cpu_has_bfloat16
from omtseg.models.networks import build_network
from omtseg.models.networks.head import favour_background
from omtseg.models.orientations import voting_orientations
from omtseg.models.phase import Phase, phases_of

Weights = Mapping[str, Tensor]


def build_part(settings: NetworkSettings, in_channels: int, out_channels: int) -> nn.Module:
    return build_network(settings.name, in_channels, out_channels, settings.widths, settings.options)


class _OneDnnConvolutions(TorchFunctionMode):
    """For one small image, PyTorch passes over oneDNN for its own 3D convolution, which takes three times as long."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Sequence[Any] = (), options: Any = None
    ) -> Any:
        if function is torch.conv3d and len(arguments) == 7 and isinstance(arguments[4], tuple):
            images, kernel, bias, stride, padding, dilation, groups = arguments
            return torch.mkldnn_convolution(images, kernel, bias, padding, stride, dilation, groups)
        return function(*arguments, **(options or {}))


class Network(nn.Module):
    """A phase's network. That is one part with every output, or paper 1's one part for each region."""

    def __init__(self, phase: Phase) -> None:
        super().__init__()
        self.channels, self.region_classes = phase.channels, phase.region_classes
        self.parts = nn.ModuleList(
            build_part(phase.network, len(phase.inputs), len(channels)) for channels in phase.channels_by_part
        )
        if self.channels.exclusive:
            favour_background(self)
        self.spatial_dims, self.stride = (int(getattr(self.parts[0], name)) for name in ("spatial_dims", "stride"))
        self.layout = torch.channels_last_3d if self.spatial_dims == 3 else torch.channels_last
        self.to(memory_format=self.layout)  # type: ignore[call-overload]
        self.precision = phase.precision
        self.optional_sequences = len(phase.task.sequences) if phase.takes_subsets else 0

    def half_type(self, device: torch.device) -> torch.dtype | None:
        """The type for mixed precision: by default the one that this hardware computes natively, if any."""
        if self.precision == "auto":
            if device.type == "cuda":
                return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
            return torch.bfloat16 if cpu_has_bfloat16() else None
        return {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(self.precision)

    def forward(self, images: Tensor) -> Tensor:
        half = self.half_type(images.device)
        if self.training and images.is_cpu and min(images.shape[2:]) <= 2 * self.stride:
            half = None  # oneDNN's bfloat16 weight gradients are garbage where a level is one or two cells across
        images = images.to(half or torch.float32, memory_format=self.layout)
        if self.optional_sequences:  # a missing sequence is exactly zero, which is also the median of a present one
            images = torch.cat([images, (images[:, : self.optional_sequences] != 0).to(images.dtype)], 1)
        with torch.autocast(images.device.type, half, enabled=half is not None):
            logits: list[Tensor] = [part(images) for part in self.parts]
        return logits[0] if len(logits) == 1 else torch.cat(logits, 1)

    @torch.no_grad()
    def probabilities(self, images: Tensor) -> Tensor:
        """(B, C, *spatial) to float32 (B, regions, *spatial)."""
        plain_cpu = images.is_cpu and self.half_type(images.device) is None and torch.backends.mkldnn.is_available()
        with _OneDnnConvolutions() if plain_cpu else nullcontext():
            return self.channels.region_probabilities(self(images), self.region_classes)


def loaded(phase: Phase, weights: Weights, device: torch.device) -> Network:
    """A network ready to predict. It uses the precision that suits `device`, unless it was trained in float32."""
    network = Network(phase)
    network.load_state_dict(weights)
    network.precision = "float32" if network.precision == "float32" else "auto"
    return network.to(device).eval()


def check_settings(settings: Settings, task: Task | None = None) -> None:
    """Refuse, before any compute, what could only fail later.

    Until the task is known, BraTS's stands in for it. A user's own network may suit only their task, so it waits.
    """
    phases = phases_of(settings, task or GLIOMA.with_sequences(settings.data.modalities or GLIOMA_SEQUENCES))
    view = phases[-1].view
    if task:
        check_clean_up(settings, task)
    if view.phases == 2 and not view.magnifies:
        raise InputError(f"The view {settings.view.name} cannot magnify Net0's tumour. Set view.phases=1.")
    stride = _check_network(phases[-1]) if task or ":" not in settings.network.name else None
    voting_orientations(settings.augment.orientations, settings.predict.orientations, view.spatial_dims)
    for phase in reversed(phases):
        phase.loss()
        if phase.schedule.batch == 1 and view.side == stride:
            raise InputError(
                f"With {phase.section}.batch=1, the coarsest level has one value to normalise. Raise it to 2."
            )


def check_clean_up(settings: Settings, task: Task) -> None:
    if unknown := sorted(settings.predict.clean_up.keys() - set(task.region_names)):
        raise InputError(f"predict.clean_up names {unknown[0]}, and the regions are {', '.join(task.region_names)}.")


def _check_network(phase: Phase) -> int:
    """Refuse a network that cannot take the view's samples, and return its stride."""
    name, view = phase.network.name, phase.view
    spatial_dims, stride, min_side = _geometry(
        phase.network.model_dump_json(), len(phase.inputs), len(phase.channels_by_part[0])
    )
    if spatial_dims != view.spatial_dims:
        remedy = "view.name=slices" if spatial_dims == 2 else "a 3D view (omt, resize or patches)"
        raise InputError(
            f"The network {name} is {spatial_dims}D, and the view {view.name} gives {view.spatial_dims}D samples. "
            f"Use {remedy}."
        )
    if view.side % stride or view.side < min_side:
        raise InputError(
            f"The network {name} halves its input down to 1/{stride}, so {view.side_key} must be a multiple of "
            f"{stride} and at least {max(min_side, stride)}, but it is {view.side}. "
            "Change it, or give fewer network.widths."
        )
    return stride


@lru_cache(maxsize=256)
def _geometry(settings_json: str, in_channels: int, out_channels: int) -> tuple[int, int, int]:
    """Cached, because a sweep checks many settings that share a network."""
    part = build_part(NetworkSettings.model_validate_json(settings_json), in_channels, out_channels)
    spatial_dims, stride, min_side = (int(getattr(part, name)) for name in ("spatial_dims", "stride", "min_side"))
    return spatial_dims, stride, min_side
