"""Grey levels, tints and lettering, from which the pictures are made."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFont

from omtseg.report.colours import Legend

# Every tint's palette has these, for marks that are drawn on it.
WHITE, BLACK = (255, 255, 255), (0, 0, 0)


def grey_window(volume: NDArray[Any]) -> tuple[float, float]:
    """The intensities shown as black and as white, from a sparse sample of the non-zero voxels."""
    step = max(min(volume.shape) // 24, 1)
    sample = volume[::step, ::step, ::step]
    sample = sample[(sample != 0) & np.isfinite(sample)]
    if not sample.size:
        return 0.0, 1.0
    low, high = (float(value) for value in np.percentile(sample, (0.5, 99.7)))
    return (low, high) if high > low else (low - 1.0, low + 1.0)


def to_grey(values: NDArray[Any], window: tuple[float, float]) -> NDArray[np.uint8]:
    """Grey levels. NaNs are black, and so are exact zeros, which lie outside the brain, in z-scored scans too."""
    values = np.ascontiguousarray(values, np.float32)
    scaled = np.fmin(np.fmax((values - window[0]) * (255 / (window[1] - window[0])), 0), 255)
    grey: NDArray[np.uint8] = scaled.astype(np.uint8) * (values != 0)
    return grey


def outline(codes: NDArray[Any]) -> NDArray[np.bool_]:
    """The pixels of (rows, columns) that have a neighbour of a lower code."""
    edge = np.zeros(codes.shape, bool)
    edge[1:] |= codes[1:] > codes[:-1]
    edge[:-1] |= codes[:-1] > codes[1:]
    edge[:, 1:] |= codes[:, 1:] > codes[:, :-1]
    edge[:, :-1] |= codes[:, :-1] > codes[:, 1:]
    return edge


def tint(codes: NDArray[np.uint8], colours: Legend, opacity: float) -> Image.Image:
    """A palette image that gives the pixels of code c the c-th colour at `opacity`, and each patch a solid outline."""
    image = Image.fromarray(codes + outline(codes) * np.uint8(len(colours)))
    clear = [(*BLACK, 0), *((*colour, round(255 * opacity)) for colour in colours.values())]
    solid = [(*colour, 255) for colour in (*colours.values(), WHITE, BLACK)]
    image.putpalette([channel for entry in clear + solid for channel in entry], "RGBA")
    return image


def tinted(grey: Image.Image, layer: Image.Image) -> Image.Image:
    """`layer`, a `tint`, over a grey image of its size."""
    colour, over = grey.convert("RGB"), layer.convert("RGBA")
    colour.paste(over, mask=over)
    return colour


@functools.cache
def font(size_px: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Pillow's own font, so that pictures are the same on every machine."""
    return ImageFont.load_default(size_px)
