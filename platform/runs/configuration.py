"""Where a command's settings come from: a preset, a config file and overrides."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from omtseg import storage
from omtseg.cluster import connection
from omtseg.config import layers
from omtseg.config.settings import Settings
from omtseg.errors import InputError
from omtseg.models.devices import usable_gpus
from omtseg.models.networks import require_trusted


@dataclass(frozen=True)
class Configuration:
    """`--preset`, `--config` and `--set`. Overrides are `KEY=VALUE` strings, or a mapping of dotted keys.

    `trust_code` allows a network class that is named only by a stored run or model, or by a space, to be imported.

    Example:
        Configuration("cpu", overrides={"train.epochs": 50})
    """

    preset: str | None = None
    config: str | None = None
    overrides: Sequence[str] | Mapping[str, Any] = field(default_factory=tuple)
    trust_code: bool = False

    def resolve(self, base: Settings | None = None, over_preset: Mapping[str, Any] | None = None) -> Settings:
        """A named preset with `over_preset`, or else `base`, or else this machine's; then the file and overrides."""
        values, overrides = self._layers()
        named_in_file = values.pop("preset", None)
        if name := self.preset or named_in_file:
            base = layers.apply(layers.preset(str(name)), over_preset or {})
        elif base is None:
            base = layers.preset(_default_preset())
        return layers.apply(base, values, overrides)

    def require_trusted(self, settings: Settings) -> None:
        """Refuse to import a network unless the user consents. Writing its name is consent; a stored name is not."""
        name = settings.network.name
        written = any(layers.flatten(layer).get("network.name") == name for layer in self._layers())
        require_trusted(name, self.trust_code or written)

    def _layers(self) -> tuple[dict[str, Any], Mapping[str, Any]]:
        values: dict[str, Any] = {}
        if self.config is not None:
            try:
                values = storage.read_yaml(storage.absolute(self.config))
            except FileNotFoundError:
                raise InputError(f"The config file {self.config} does not exist. Check the path.") from None
        return values, self.overrides if isinstance(self.overrides, Mapping) else layers.parse_overrides(self.overrides)


def _default_preset() -> str:
    if connection.on_cluster():
        raise InputError("On a cluster, whose head may have no GPU, the preset must be named: add --preset gpu or cpu.")
    return "gpu" if usable_gpus() else "cpu"
