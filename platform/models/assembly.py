"""From settings to a working network, and the refusal of settings that cannot work together."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from omtseg.config.settings import Settings
from omtseg.data.views import build_view
from omtseg.errors import InputError
from omtseg.models.devices import cpu_has_bfloat16
from omtseg.models.losses import Loss, region_probabilities
from omtseg.models.networks import build_network
from omtseg.models.orientations import voting_orientations

Weights = Mapping[str, Tensor]


class Network(nn.Module):
    """Net0, or the main network. That is one part with every output, or paper 1's three binary parts."""

    def __init__(self, settings: Settings, *, net0: bool, trust_code: bool) -> None:
        super().__init__()
        chosen = settings.network
        self.regions = 1 if net0 and settings.net0.regions == "wt" else 3
        self.exclusive = chosen.outputs == "classes"
        outputs = [1] * self.regions if chosen.outputs == "separate" else [self.regions + self.exclusive]
        channels = len(settings.data.modalities)
        self.parts = nn.ModuleList(
            build_network(chosen.name, channels, count, chosen.widths, chosen.options, allow_import=trust_code)
            for count in outputs
        )
        self.spatial_dims, self.stride, self.min_side = (
            int(getattr(self.parts[0], name)) for name in ("spatial_dims", "stride", "min_side")
        )
        self.layout = torch.channels_last_3d if self.spatial_dims == 3 else torch.channels_last
        self.to(memory_format=self.layout)  # type: ignore[call-overload]
        self.precision = settings.train.precision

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
        with torch.autocast(images.device.type, half, enabled=half is not None):
            logits: list[Tensor] = [part(images) for part in self.parts]
        return logits[0] if len(logits) == 1 else torch.cat(logits, 1)

    @torch.no_grad()
    def probabilities(self, images: Tensor) -> Tensor:
        """(B, C, *spatial) to float32 (B, regions, *spatial)."""
        return region_probabilities(self(images).float(), self.exclusive)

    def start_from(self, weights: Weights) -> None:
        """Take every weight that fits. Binary parts all start from a one-part Net0."""
        state = self.state_dict()
        for name, tensor in state.items():
            source = weights.get(name, weights.get("parts.0." + name.split(".", 2)[2]))
            if source is not None and source.shape == tensor.shape:
                state[name] = source
        self.load_state_dict(state)


def loaded(settings: Settings, weights: Weights, *, net0: bool, trust_code: bool, device: torch.device) -> Network:
    """A network ready to predict. It uses the precision that suits `device`, unless it was trained in float32."""
    network = Network(settings, net0=net0, trust_code=trust_code)
    network.load_state_dict(weights)
    network.precision = "float32" if network.precision == "float32" else "auto"
    return network.to(device).eval()


def build_loss(settings: Settings, *, net0: bool) -> Loss:
    owner = settings.net0 if net0 else settings
    return Loss(owner.loss, owner.loss_options, exclusive=settings.network.outputs == "classes")


def check_settings(settings: Settings, *, trust_code: bool) -> None:
    """Refuse, before any compute, what could only fail later."""
    view = build_view(settings)
    name = settings.network.name
    network = Network(settings, net0=False, trust_code=trust_code)
    if network.spatial_dims != view.spatial_dims:
        remedy = "view.name=slices" if network.spatial_dims == 2 else "a 3D view (omt, resize or patches)"
        raise InputError(
            f"The network {name} is {network.spatial_dims}D, and the view {settings.view.name} gives "
            f"{view.spatial_dims}D samples. Use {remedy}."
        )
    if view.side % network.stride or view.side < network.min_side:
        key = "omt.size" if view.magnifies else "view.window"
        raise InputError(
            f"The network {name} halves its input down to 1/{network.stride}, so {key} must be a multiple of "
            f"{network.stride} and at least {max(network.min_side, network.stride)}, but it is {view.side}. "
            "Change it, or give fewer network.widths."
        )
    if view.phases == 2 and not view.magnifies:
        raise InputError(f"The view {settings.view.name} cannot magnify Net0's tumour. Set view.phases=1.")
    if len(set(settings.data.modalities)) != len(settings.data.modalities):
        raise InputError("data.modalities names a sequence twice.")
    voting_orientations(settings.augment.orientations, settings.predict.orientations, view.spatial_dims)
    for section, schedule in (("train", settings.train), ("net0", settings.net0))[: view.phases]:
        build_loss(settings, net0=section == "net0")
        if schedule.batch % settings.train.workers:
            raise InputError(
                f"{section}.batch is the batch of all workers together, and {schedule.batch} cannot be shared by "
                f"{settings.train.workers} workers. Make it a multiple of train.workers."
            )
        if schedule.batch == 1 and view.side == network.stride:
            raise InputError(f"With {section}.batch=1, the coarsest level has one value to normalise. Raise it to 2.")
