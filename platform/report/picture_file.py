"""A case's one picture file: a JPEG that any viewer shows, whose comments hold the same views in layers for the page.

One file a case keeps down the requests to S3. The comments are UTF-8, so that they hold no mark that ends a JPEG, by
which a whole file is told from one that was cut short.
"""

import base64
import io
import itertools
from typing import Literal

from PIL import Image, JpegImagePlugin
from pydantic import BaseModel, ValidationError

from omtseg.report.colours import Legend

_TAG = b"omtseg views 1\n"
_COMMENT_BYTES = 65_000  # a segment's length must fit in 16 bits


class View(BaseModel):
    """One plane, in a panel for each of its sequences. Images are in base64."""

    kind: Literal["plane", "cube", "registration", "earlier"] = "plane"
    caption: str = ""
    names: list[str] = [""]  # of the panels
    sides: str = ""  # the directions at a panel's left and right edges, such as RL
    size_px: tuple[int, int]  # of the scans
    scans: str  # a JPEG of the panels, side by side
    overlay: str = ""  # a transparent PNG that covers one panel. Empty where there is nothing to draw

    @property
    def size_bytes(self) -> int:
        return len(self.scans) + len(self.overlay)


class Picture(BaseModel):
    """`slices` are axial, from the lowest up, and number `start` of them shows what `views[0]` does."""

    views: list[View]
    legends: dict[str, Legend] = {}  # of the colours that occur, under a heading that may be empty
    slices: list[View] = []
    start: int = 0


def as_text(image: bytes) -> str:
    return base64.b64encode(image).decode()


def encode(sheet: bytes, picture: Picture) -> bytes:
    """The JPEG `sheet`, with `picture` in comments that follow its first segment."""
    content = picture.model_dump_json(exclude_defaults=True).encode()
    parts = (_TAG + content[start : start + _COMMENT_BYTES] for start in range(0, len(content), _COMMENT_BYTES))
    comments = (b"\xff\xfe" + (len(part) + 2).to_bytes(2) + part for part in parts)
    after_first = 4 + int.from_bytes(sheet[4:6])
    return b"".join(itertools.chain([sheet[:after_first]], comments, [sheet[after_first:]]))


def decode(content: bytes) -> Picture | None:
    """A JPEG without such comments, as earlier releases wrote, is one view. None if it is no JPEG."""
    try:
        with Image.open(io.BytesIO(content), formats=["JPEG"]) as image:
            assert isinstance(image, JpegImagePlugin.JpegImageFile)
            parts = [part.removeprefix(_TAG) for _, part in image.applist if part.startswith(_TAG)]
            if parts:
                return Picture.model_validate_json(b"".join(parts))
            return Picture(views=[View(kind="earlier", size_px=image.size, scans=as_text(content))])
    except (OSError, ValidationError):
        return None
