"""Optimisers and learning-rate schedules."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from omtseg.config.settings import Schedule
from omtseg.models.devices import cpu_has_bfloat16

WARM_UP = 0.03  # of all steps


class _Float32Products(TorchFunctionMode):
    """Multiply bfloat16 matrices in float32 and round the result, as hardware that has bfloat16 does."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Sequence[Any] = (), options: Any = None
    ) -> Any:
        if function in (torch.addmm, Tensor.matmul) and arguments[0].dtype == torch.bfloat16:
            return function(*(matrix.float() for matrix in arguments), **(options or {})).bfloat16()
        return function(*arguments, **(options or {}))


class _Float32Muon(torch.optim.Muon):
    """PyTorch's Muon always multiplies in bfloat16, which a CPU without that type emulates very slowly."""

    def step(self, closure: Any = None) -> Any:
        with _Float32Products():
            return super().step(closure)  # type: ignore[no-untyped-call]


class Optimiser:
    """One optimiser for a network. With `muon`, Muon takes the convolution kernels and AdamW the rest."""

    def __init__(self, network: nn.Module, schedule: Schedule) -> None:
        rate, decay = schedule.learning_rate, schedule.weight_decay
        parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        self.matrices: dict[nn.Parameter, nn.Parameter] = {}
        if schedule.optimiser == "muon":
            kernels = [p for p in parameters if p.ndim > 3 and min(p.shape[:2]) >= 8]
            # Muon takes matrices. These share the kernels' memory, in which channels come last.
            self.matrices = {kernel: nn.Parameter(_as_matrix(kernel.detach())) for kernel in kernels}
            parameters = [parameter for parameter in parameters if parameter not in self.matrices]
        self.parts: list[torch.optim.Optimizer]
        if schedule.optimiser == "sgd":
            self.parts = [torch.optim.SGD(parameters, rate, momentum=0.99, nesterov=True, weight_decay=decay)]
        else:
            kind = torch.optim.Adam if schedule.optimiser == "adam" else torch.optim.AdamW
            self.parts = [kind(parameters, rate, weight_decay=decay, fused=True)]
        if self.matrices:
            matrices = list(self.matrices.values())
            muon = _Float32Muon if matrices[0].is_cpu and not cpu_has_bfloat16() else torch.optim.Muon
            self.parts.append(muon(matrices, rate, decay, ns_steps=4, adjust_lr_fn="match_rms_adamw"))

    def ready(self, rate: float) -> Iterator[torch.optim.Optimizer]:
        """Each part, set to `rate` and holding its gradients."""
        for kernel, matrix in self.matrices.items():
            matrix.grad = None if kernel.grad is None else _as_matrix(kernel.grad)
        for part in self.parts:
            for group in part.param_groups:
                group["lr"] = rate
            yield part

    def state(self) -> dict[str, Tensor]:
        return {
            f"{number}.{index}.{name}": value
            for number, part in enumerate(self.parts)
            for index, values in part.state_dict()["state"].items()
            for name, value in values.items()
        }

    def restore(self, tensors: dict[str, Tensor]) -> None:
        states: list[dict[int, dict[str, Tensor]]] = [{} for _ in self.parts]
        for key, value in tensors.items():
            number, index, name = key.split(".")
            parameter = self.parts[int(number)].param_groups[0]["params"][int(index)]
            # Fused kernels walk a parameter and its state together, so their layouts must agree.
            laid_out = torch.empty_like(parameter).copy_(value) if value.shape == parameter.shape else value
            states[int(number)].setdefault(int(index), {})[name] = laid_out
        for part, state in zip(self.parts, states, strict=True):
            part.load_state_dict({"state": state, "param_groups": part.state_dict()["param_groups"]})


def _as_matrix(kernel: Tensor) -> Tensor:
    return kernel.movedim(1, -1).view(len(kernel), -1)


def learning_rate(schedule: Schedule, epochs_done: float, epochs: float) -> float:
    """The rate after `epochs_done` of `epochs`."""
    progress = min(epochs_done / epochs, 1.0)
    factor = {
        "cosine": min(0.05 + progress / WARM_UP, (1 + math.cos(math.pi * progress)) / 2),
        "step": 0.95 ** (epochs_done // 10),  # paper 1
        "poly": (1 - progress) ** 0.9,  # nnU-Net
        "constant": 1.0,
    }[schedule.schedule]
    return schedule.learning_rate * float(factor)
