"""What `predict` does about a file that already has the name of a case's mask."""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from omtseg import storage
from omtseg.data import images
from omtseg.data.content import content_key, etag_key
from omtseg.data.find.files import CaseFiles
from omtseg.data.images import nifti
from omtseg.data.mask_notes import MaskNote, MaskRecord, find_note, has_copied_text, keep_record, read_record
from omtseg.data.masks import mask_of
from omtseg.errors import InputError
from omtseg.infer.lesion_table import LESION_ROWS
from omtseg.infer.mask_row import corrected_cells, mask_row, noted_row
from omtseg.storage.keys import key_of
from omtseg.storage.outputs import OutputFolder, locked

Row = dict[str, Any]

NOT_OURS = "was not written by `omtseg predict`"
OF_ANOTHER_CASE = "belongs to another case of the same name"


@dataclass(frozen=True)
class Origin:
    """Which scans a mask was made from. The paths are hashed, so a mask that is passed on reveals none."""

    input: str  # their content key
    source: str  # the key of their paths
    etag: str | None  # on S3, a key that shows them unchanged without a download
    files: str  # the key of each path, with spaces between. A case that gains or loses a sequence keeps some

    @classmethod
    def of(cls, files: CaseFiles, earlier: "EarlierMask | None") -> "Origin":
        etag = etag_key(files, with_label=False)
        last_seen = earlier.last_seen if earlier else {}
        unchanged = last_seen.get("input") if etag and etag == last_seen.get("etag") else None
        content = unchanged or content_key(files, with_label=False)
        return cls(content, key_of(_places(files)), etag, " ".join(map(key_of, _places(files))))

    @property
    def noted(self) -> dict[str, str]:
        """What a mask's note keeps."""
        return {"input": self.input, "source": self.source, "files": self.files}

    def lies_where(self, earlier: Mapping[str, Any]) -> bool:
        """Whether these scans are at the paths in a note or a record, but for those that were added or removed."""
        own, theirs = set(self.files.split()), set(str(earlier.get("files")).split())
        return self.source == earlier.get("source") or own <= theirs or own >= theirs

    @staticmethod
    def is_unchanged(files: CaseFiles, last_seen: Mapping[str, str | None]) -> bool:
        """Whether the scans are where and as they were, as far as that shows without a download."""
        if last_seen.get("source") != key_of(_places(files)):
            return False
        if etag := etag_key(files, with_label=False):
            return etag == last_seen.get("etag")
        return content_key(files, with_label=False) == last_seen.get("input")


@dataclass(frozen=True)
class EarlierMask:
    """`file` is None if it cannot be read as an image, and `noted` is None if it is not one of ours."""

    path: str
    case: str
    digest: str | None
    file: nifti.Nifti | None = None
    noted: MaskNote | None = None
    record: MaskRecord | None = None
    etag: str | None = None

    @classmethod
    def read(cls, path: str, case: str, row: Mapping[str, Any] | None = None) -> "EarlierMask | None":
        with storage.holding([path]):
            try:
                digest, etag = storage.digest(path), storage.etag(path)  # first, so that any later change shows
            except FileNotFoundError:
                return None
            try:
                file = images.read(path)
                noted = find_note(file, case, row)
            except storage.StorageError:
                raise
            except InputError:
                return cls(path, case, digest)
        record = read_record(storage.parent(path), case)
        record = record if record and noted and record.note == noted.note else None
        return cls(path, case, digest, file=file, noted=noted, record=record, etag=etag)

    @property
    def last_seen(self) -> Mapping[str, str | None]:
        return self.record.origin if self.record else {}

    def is_of(self, origin: Origin) -> bool:
        """Whether it was made from these scans. On S3, the first release noted their ETag key as the input."""
        if self.noted is None or "input" not in self.noted.note:
            return False
        known = {self.noted.note["input"], self.last_seen.get("input")} - {None}
        return origin.input in known or origin.etag in known

    def conflict(self, origin: Origin, model: str) -> str | None:
        """Why only --overwrite may replace it, as the end of a sentence. None if it is simply outdated or current."""
        if self.file is None:
            return f"cannot be read: it is damaged, or {NOT_OURS}"
        if self.noted is None or "input" not in self.noted.note:
            return f"{NOT_OURS}, or has been edited"
        note = self.noted.note
        if not self.is_of(origin) and not any(map(origin.lies_where, (note, self.last_seen))):
            return OF_ANOTHER_CASE
        if not self.noted.intact:
            return "has been edited" if self.is_of(origin) else "has been edited, and its scans have changed since"
        if note.get("model") != model:
            return "was made by another model, or with other settings"
        return None

    def keep_record(self, origin: Origin, etags: Mapping[str, str]) -> None:
        """Record an intact mask, where its scans now are and the ETags of its whole files, unless that is done."""
        assert self.file is not None and self.noted is not None
        if self.record is None or (self.record.origin, self.record.etags) != (asdict(origin), etags):
            keep_record(self.case, self.file, self.noted.note, asdict(origin), digest=self.digest, etags=etags)

    def remove_copied_text(self, probabilities_name: str) -> str | None:
        """Take the scan's text out of the headers of an intact mask and its probabilities. Returns its new digest."""
        assert self.file is not None and self.noted is not None
        saved_by_an_editor = self.file.note()[0] is None
        if saved_by_an_editor or not has_copied_text(self.file):
            return self.digest
        outputs = OutputFolder(storage.parent(self.path))
        if not outputs.is_users(probabilities_name) and outputs.has(probabilities_name):
            file = nifti.read(outputs.path(probabilities_name))
            outputs.write(probabilities_name, nifti.encode(file.stored, file.header))
        content = nifti.encode(self.file.stored[..., 0], self.file.header, self.noted.note)
        with locked(self.path):
            if storage.digest(self.path) != self.digest:
                return self.digest
            storage.write_bytes(self.path, content)
        return hashlib.sha256(content).hexdigest()

    def intact_row(self) -> Row:
        """The row that the mask was written with. One from before masks noted their lesions is measured for them."""
        assert self.file is not None and self.noted is not None
        if (row := noted_row(self.noted)) is not None:
            return row
        measured = mask_row(mask_of(self.file, self.noted))
        return self.noted.row | {key: measured[key] for key in ("lesions", LESION_ROWS)}

    def corrected_row(self) -> Row:
        """The row of a mask that a user has edited: its own volumes, and none of the model's figures."""
        assert self.file is not None and self.noted is not None
        row = {"case": self.case, **corrected_cells(self.noted)}
        try:
            mask = mask_of(self.file, self.noted)
        except InputError as error:
            reason = str(error).replace("--labels", "--labels in `omtseg measure`")
            message = f"The mask has been edited, so it was left alone. It has no volumes: {reason}"
            return row | {"message": message, "review": True, "review_reason": "the edited labels cannot be read"}
        message = "The mask has been edited, so it was left alone. The volumes are those of the edited mask."
        return row | mask_row(mask) | {"message": message}


def _places(files: CaseFiles) -> list[str]:
    """Where each scan lies. A DICOM series' own name does not say, and two sites may well give the same."""
    return [
        storage.join(series.archive or storage.parent(min(series.files)), path)
        if (series := files.series.get(path))
        else path
        for path in files.scan_paths
    ]


def is_made_from(path: str, files: CaseFiles) -> bool:
    """Whether the mask at `path` says that it was predicted from these scans, or from those that its model reads."""
    mask = EarlierMask.read(path, files.name)
    if mask is None or mask.noted is None:
        return False
    sequences = mask.noted.note.get("sequences", files.scans)
    read = replace(files, scans={name: scan for name, scan in files.scans.items() if name in sequences})
    return mask.is_of(Origin.of(read, mask))
