"""The pictures that a page embeds: those of the cases that most need a look, within a bound on their size."""

import itertools
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

from omtseg import storage
from omtseg.report.blocks import Section, render
from omtseg.report.cases import Headline, has_truth
from omtseg.report.colours import Legend, class_colours, error_colours
from omtseg.report.figures import CUBE_LEGEND, figure_name
from omtseg.report.picture_file import Picture, View, decode
from omtseg.report.saved import Saved
from omtseg.storage.outputs import OutputFolder

# However many cases there are, this much is kept for the slices of the first ones.
SLICES_BYTES = 3_000_000
_MARKUP_BYTES = 350  # around each view
_READERS = 8  # On S3 the time is all latency.


@dataclass(frozen=True)
class Gallery:
    saved: Saved
    shown: list[tuple[str, Headline, Picture]]
    left_out: int

    @classmethod
    def read(cls, saved: Saved, ranked: Mapping[str, Headline], most: int, room_bytes: int) -> Self:
        on_disk = {storage.name(path) for path in storage.list_files(storage.join(saved.folder, "figures"))}
        # A failed case's picture would be that of an earlier mask, which may be another patient's.
        rows = [] if saved.rows("scores.csv") else saved.rows("cases.csv")
        failed = {row["case"] for row in rows if row["status"] == "failed"}
        pictured = [case for case in ranked if "/" not in case and storage.name(figure_name(case)) in on_disk]
        pictured = [case for case in pictured if case not in failed]

        pictures: dict[str, Picture] = {}
        views_bytes = slices_bytes = unreadable = 0
        for case, picture in _read_pictures(saved.folder, pictured[:most]):
            if picture is None:
                unreadable += 1
                continue
            slices_bytes += _size(picture.slices)
            if views_bytes + _size(picture.views) + min(slices_bytes, SLICES_BYTES) > room_bytes:
                break
            views_bytes += _size(picture.views)
            pictures[case] = picture
        total_bytes = views_bytes
        for picture in pictures.values():
            total_bytes += _size(picture.slices)
            if total_bytes > room_bytes:
                picture.slices = []
        shown = [(case, ranked[case], picture) for case, picture in pictures.items()]
        return cls(saved, shown, left_out=len(pictured) - unreadable - len(shown))

    @property
    def anchors(self) -> dict[str, str]:
        return {case: f"figure-{index}" for index, (case, _, _) in enumerate(self.shown)}

    def sections(self) -> Iterator[Section]:
        if not self.shown:
            return
        count, with_slices = len(self.shown), sum(bool(picture.slices) for _, _, picture in self.shown)
        sentences = [
            "The worst case is first." if has_truth(self.saved) else "The cases are in the order of their table.",
        ]
        if any(picture.views[0].kind == "earlier" for _, _, picture in self.shown):
            sentences.append("A picture with no Overlay switch is from an earlier release, and may lack pieces.")
        sentences.append("Three planes cross a mask's largest piece, and others the rest. Click one to enlarge it.")
        if with_slices:
            which = "Each case has" if with_slices == count else f"The first {with_slices} have"
            sentences.append(f"{which} a slider that moves through the slices.")
        if self.left_out:
            sentences.append(f"This page holds {count} of {count + self.left_out:,} pictures. All are in figures/.")
        html = render("gallery.html", cases=self.shown, anchors=self.anchors, earlier_legends=self._earlier_legends())
        yield Section("overlays", "Pictures", " ".join(sentences), html)

    def _earlier_legends(self) -> dict[str, Legend]:
        """Those of a picture that does not hold its own."""
        classes = class_colours(self.saved.task)
        if not has_truth(self.saved):
            return {"": classes}
        cube = {CUBE_LEGEND: classes} if self.saved.rows("validation.csv") else {}
        return {"": error_colours(self.saved.task).legend, **cube}


def _size(views: list[View]) -> int:
    return sum(view.size_bytes + _MARKUP_BYTES for view in views)


def _read_pictures(folder: str, cases: list[str]) -> Iterator[tuple[str, Picture | None]]:
    """A few at a time, so that few are fetched past the last that fits."""
    with ThreadPoolExecutor(_READERS) as pool:
        for batch in itertools.batched(cases, _READERS):
            for case, content in zip(batch, pool.map(OutputFolder(folder).read, map(figure_name, batch)), strict=True):
                yield case, decode(content) if content else None
