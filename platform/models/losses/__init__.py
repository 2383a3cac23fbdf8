"""Losses: weighted sums of named terms, over overlapping regions or exclusive classes."""

import math
from collections.abc import Mapping

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from omtseg.errors import InputError
from omtseg.models.channels import Channels
from omtseg.models.losses import cross_entropy, dice, focal, generalised_dice, tversky
from omtseg.models.losses.comparison import Comparison, mean_over_ranks
from omtseg.models.losses.term import Term

__all__ = ["TERMS", "Loss"]

TERMS: dict[str, type[Term]] = {
    "dice": dice.Dice,
    "cross_entropy": cross_entropy.CrossEntropy,
    "focal": focal.Focal,
    "tversky": tversky.Tversky,
    "generalised_dice": generalised_dice.GeneralisedDice,
}


class Loss(nn.Module):
    """Σ weight × term, from logits (B, K, *spatial) and uint8 class indices (B, *spatial), computed in float32.

    Under `torch.distributed` every rank must call the loss together, each on an equal share of the batch. All get
    the whole batch's value, and the gradients that DDP averages are those of a single process.
    """

    def __init__(self, weights: Mapping[str, float], options: Mapping[str, Mapping[str, float]]) -> None:
        super().__init__()
        # Sorted, so that every rank adds the terms and communicates in one order.
        terms = {name: _build_term(name, options.get(name, {})) for name in sorted({*weights, *options})}
        for name, weight in weights.items():
            if not (math.isfinite(weight) and weight >= 0):
                raise InputError(f"the weight of the loss term {name} is {weight}: use a finite number, 0 or more")
        self.terms = [(weights[name], term) for name, term in terms.items() if weights.get(name)]
        if not self.terms:
            raise InputError(f"every loss weight is 0: give a positive weight to one of {', '.join(TERMS)}")

    def forward(self, logits: Tensor, labels: Tensor, channels: Channels) -> Tensor:
        with torch.autocast(logits.device.type, enabled=False):
            comparison = Comparison(logits, labels, channels)
            return mean_over_ranks(torch.stack([weight * term(comparison) for weight, term in self.terms]).sum())


def _build_term(name: str, options: Mapping[str, float]) -> Term:
    if name not in TERMS:
        raise InputError(f"unknown loss term {name!r}: choose from {', '.join(TERMS)}")
    choices = TERMS[name].model_fields
    for option in options:
        if option not in choices:
            raise InputError(f"the loss term {name} has no option {option!r}: it has {', '.join(choices) or 'none'}")
    try:
        return TERMS[name](**options)
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, (name, *fault["loc"])))
        raise InputError(f"the loss option {where} is {fault['input']!r}: {fault['msg'].lower()}") from error
