"""Prediction of one case, with no Ray."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from omtseg.infer.segmenter import Segmentation, Segmenter

__all__ = ["Segmentation", "Segmenter"]


def __getattr__(name: str) -> Any:
    """Import PyTorch only for those who predict, not for those who only score."""
    if name not in __all__:
        raise AttributeError(name)
    from omtseg.infer import segmenter

    return getattr(segmenter, name)
