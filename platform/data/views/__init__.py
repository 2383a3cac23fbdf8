"""A view turns a scan into network input, and carries the output back to the scan's grid."""

from omtseg.config.settings import Settings
from omtseg.data.views.base import Placement, View
from omtseg.data.views.omt import OmtView
from omtseg.data.views.patches import PatchesView
from omtseg.data.views.resize import ResizeView
from omtseg.data.views.slices import SlicesView
from omtseg.errors import InputError

__all__ = ["VIEWS", "Placement", "View", "build_view"]

VIEWS: dict[str, type[View]] = {
    "omt": OmtView,
    "resize": ResizeView,
    "patches": PatchesView,
    "slices": SlicesView,
}


def build_view(settings: Settings) -> View:
    if settings.view.name not in VIEWS:
        raise InputError(f"Unknown view {settings.view.name!r}. Choose from {', '.join(VIEWS)}.")
    return VIEWS[settings.view.name](settings)
