"""Telling a result that was cut short, by a full disk or a broken copy, from one that a user has edited."""

import gzip
import io
import zlib

TEXT_ENDINGS = (".csv", ".json", ".md", ".yaml")
# The first bytes of each format, and the mark that no whole file lacks.
_MARKS = {
    ".jpg": (b"\xff\xd8", b"\xff\xd9"),
    ".png": (b"\x89PNG", b"IEND"),
    ".html": (b"<!doctype html>", b"</html>"),
}


def is_cut_from(written: bytes, content: bytes, name: str) -> bool:
    """Whether the text `content` is the start of `written`, and ends where nobody would end it.

    To delete the last lines is an edit, even with the line break, unless that leaves JSON or a block of code open.
    """
    content = content.rstrip(b"\0")
    rest = written[len(content) :]
    if not written.startswith(content) or not rest.strip():
        return False
    between_lines = content.endswith(b"\n") or (rest.startswith((b"\r", b"\n")) and not content.endswith(b"\r"))
    left_open = name.endswith(".json") or (name.endswith(".md") and content.count(b"```") % 2 == 1)
    return not content or left_open or not between_lines


def is_broken(content: bytes, name: str) -> bool:
    """Whether a picture, a page or a packed image is empty, or starts as one and does not end as one."""
    if not content.strip(b"\0"):
        return True
    if name.endswith(".gz"):
        return content.startswith(b"\x1f\x8b") and not _unpacks(content)
    return any(
        name.endswith(ending) and start.lower().startswith(content[: len(start)].lower()) and end not in content
        for ending, (start, end) in _MARKS.items()
    )


def _unpacks(content: bytes) -> bool:
    try:
        gzip.GzipFile(fileobj=io.BytesIO(content)).seek(0, io.SEEK_END)
    except (EOFError, zlib.error, gzip.BadGzipFile):
        return False
    return True
