"""Networks by name. A network's module is imported only when it is asked for, since MONAI is slow to import.

A network is an `nn.Module` built as `cls(in_channels, out_channels, widths=..., **options)` that maps images
(B, C, *spatial) to logits (B, K, *spatial). `spatial_dims` is 2 or 3, every side of the input must be a multiple of
`stride`, and the longest must be at least `min_side`.
"""

import inspect
import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from omtseg.errors import InputError

NETWORKS = {
    "resunet": "omtseg.models.networks.resunet:ResUNet",
    "res-gated": "omtseg.models.networks.res_gated:ResGatedUNet",
    "dense-2d": "omtseg.models.networks.dense_2d:DenseUNet2d",
    "ddb": "omtseg.models.networks.ddb:DDBUNet",
    "segresnet": "omtseg.models.networks.segresnet:SegResNet",
    "dynunet": "omtseg.models.networks.dynunet:DynUNet",
}


def require_trusted(name: str, trust_code: bool) -> None:
    """Refuse a class that is not omtseg's, unless the user consents. Settings from a file must pass this first."""
    if ":" in name and not trust_code:
        raise InputError(f"the network {name} is not part of omtseg, and loading it runs its code: add --trust-code")


def build_network(
    name: str, in_channels: int, out_channels: int, widths: Sequence[int] | None, options: Mapping[str, Any]
) -> nn.Module:
    """Build one of `NETWORKS`, or a user's "package.module:Class", which `require_trusted` has let through.

    `widths` is the number of features at each resolution, finest first; None keeps the network's own.
    """
    cls = _find_class(name)
    _check_options(name, cls, options)
    arguments = dict(options)
    if widths is not None:
        if not widths or min(widths) < 1:
            raise InputError(f"the widths of the network {name} are {list(widths)}: give one positive number a level")
        arguments["widths"] = tuple(widths)
    try:
        network = cls(in_channels, out_channels, **arguments)
    except (TypeError, ValueError) as error:
        raise InputError(f"the network {name} cannot be built with {arguments}: {error}") from error
    for attribute, default in (("spatial_dims", 3), ("stride", 1), ("min_side", 1)):
        if not hasattr(network, attribute):
            setattr(network, attribute, default)
        if not isinstance(getattr(network, attribute), int):
            raise InputError(f"the attribute {attribute} of the network {name} must be one whole number")
    return network


def _find_class(name: str) -> type[nn.Module]:
    if name in NETWORKS:
        found = pkgutil.resolve_name(NETWORKS[name])
    elif ":" not in name:
        raise InputError(
            f"unknown network {name!r}: choose from {', '.join(NETWORKS)}, or name your own as package.module:Class"
        )
    else:
        try:
            found = pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(
                f"the network {name} cannot be imported ({error}): install it, or put its folder on PYTHONPATH"
            ) from error
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise InputError(f"the network {name} is not a subclass of torch.nn.Module: name a class that is")
    return found


def _check_options(name: str, cls: type[nn.Module], options: Mapping[str, Any]) -> None:
    parameters = list(inspect.signature(cls).parameters.values())
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return
    choices = [parameter.name for parameter in parameters[2:] if parameter.name != "widths"]
    for option in options:
        if option not in choices:
            raise InputError(f"the network {name} has no option {option!r}: it has {', '.join(choices) or 'none'}")
