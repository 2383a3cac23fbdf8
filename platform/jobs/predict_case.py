"""What `predict` does for one case: judge the files that are there, and write its mask and what belongs to it."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from omtseg import storage
from omtseg.cluster.fanout import explain
from omtseg.config.task import Task
from omtseg.data import images
from omtseg.data.case import Case
from omtseg.data.clinical.dicom_seg import encode_dicom_seg
from omtseg.data.find.files import CaseFiles, Series
from omtseg.data.mask_grid import reference_sequence
from omtseg.data.mask_notes import MaskNote, keep_record, read_record
from omtseg.data.masks import mask_of
from omtseg.errors import InputError
from omtseg.infer.case_table import mask_path
from omtseg.infer.earlier_mask import OF_ANOTHER_CASE, EarlierMask, Origin
from omtseg.infer.lesion_table import LESION_ROWS
from omtseg.infer.mask_row import guess_note, noted_row
from omtseg.infer.result import Segmentation
from omtseg.report import figure_name
from omtseg.runs.segmenting import Row, Segmenting, picture_of
from omtseg.storage.outputs import OutputFolder, locked, require_shared


@dataclass(frozen=True)
class _ListedCase(CaseFiles):
    """A case with the ETags that its results, and perhaps its scans, had as the command began. None is no file."""

    etags: dict[str, str | None] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class _Plan:
    """What `begin` saw. `replaces` is the digest of the file that the new mask may replace."""

    files: CaseFiles
    origin: Origin
    replaces: str | None
    replaces_another_case: bool


@dataclass(frozen=True)
class Predicting(Segmenting):
    """Rows carry keys for the command, which takes them out: `input`, `mask_digest` and `replaced_another_case`."""

    out: str
    probabilities: bool
    overwrite: bool
    only_mask: str | None  # the name of the one file to write in `out`, which is then not a folder of results

    def listed(self, cases: Sequence[CaseFiles]) -> Sequence[CaseFiles]:
        """On S3, the cases with what a listing says of their files, which spares most requests for each."""
        if not storage.is_remote(self.out):
            return cases
        results = {files.name: self._result_paths(files) for files in cases}
        etags = storage.etags(path for paths in results.values() for path in paths)
        with_mask = (files for files in cases if etags.get(self.mask_path(files.name)))
        etags |= storage.etags(path for files in with_mask for path in files.scan_paths)
        return [
            _ListedCase(
                **vars(files),
                etags={path: etags[path] for path in (*results[files.name], *files.scan_paths) if path in etags},
            )
            for files in cases
        ]

    def wants_probabilities(self) -> bool:
        return self.probabilities

    def begin(self, files: CaseFiles) -> tuple[Case, Any] | Row:
        if not self.only_mask:
            require_shared(self.out)
        if row := self._row_of_unchanged_files(files):
            return row
        earlier = None if self._is_new(files) else EarlierMask.read(self.mask_path(files.name), files.name)
        try:
            # Scans that already have a mask may need no download.
            origin = Origin.of(files, earlier) if earlier else None
            if earlier and origin and (row := self._row_without_work(files, earlier, origin, overwrite=self.overwrite)):
                return row
            with storage.holding(files.scan_paths):
                origin = origin or Origin.of(files, None)
                case = self.read_case(files)
        except InputError as error:
            if isinstance(error, storage.StorageError) or earlier is None:
                raise
            raise InputError(f"{error} {earlier.path} is from an earlier run, and may be outdated.") from None
        another = earlier is not None and earlier.conflict(origin, self.description.id) == OF_ANOTHER_CASE
        return case, _Plan(files, origin, replaces=earlier.digest if earlier else None, replaces_another_case=another)

    def _is_new(self, files: CaseFiles) -> bool:
        """Whether the listing had nothing under the names of the case's results."""
        etags = _etags(files)
        return all(path in etags and etags[path] is None for path in self._result_paths(files))

    def _row_of_unchanged_files(self, files: CaseFiles) -> Row | None:
        """The row of a case whose listed files are those that its record knows as whole and current."""
        name, etags = files.name, _etags(files)
        if not etags.get(self.mask_path(name)) or (record := read_record(self.out, name)) is None:
            return None
        wanted = [_mask_name(name), *self._wanted_names(files)]
        if etags.get(storage.join(self.out, figure_name(name)), "not listed") is not None:
            wanted.append(figure_name(name))
        for result in wanted:
            if result not in record.etags or record.etags[result] != etags.get(storage.join(self.out, result)):
                return None
        if record.note.get("model") != self.description.id or not self._is_in_scheme(record.note):
            return None
        if (row := noted_row(MaskNote(record.note, intact=True))) is None:
            return None
        listed = {path: storage.Held(etag=etags.get(path)) for path in files.scan_paths}
        with storage.holding(known=listed), suppress(InputError):  # `begin` meets it again, and explains it
            if Origin.is_unchanged(files, record.origin):
                about = {"case": name, "input": record.origin["input"], "mask_digest": record.digest, "reused": True}
                return row | about
        return None

    def _whole_etags(self, files: CaseFiles, earlier: EarlierMask) -> dict[str, str]:
        """The ETags of an intact mask, and of those listed files beside it that `_lacks_companion` has passed."""
        if earlier.etag is None:
            return {}
        name, outputs = files.name, OutputFolder(self.out)
        etags = {_mask_name(name): earlier.etag}
        for companion in (figure_name(name), *self._wanted_names(files)):
            if (etag := _etags(files).get(outputs.path(companion))) and not outputs.is_users(companion):
                etags[companion] = etag
        return etags

    def _row_without_work(
        self, files: CaseFiles, earlier: EarlierMask, origin: Origin, *, overwrite: bool
    ) -> Row | None:
        """The case's row if its earlier mask stays, and None if a new one is to replace it."""
        noted, conflict = earlier.noted, earlier.conflict(origin, self.description.id)
        about = {"case": earlier.case, "input": origin.input, "mask_digest": earlier.digest}
        same_scans = noted is not None and earlier.is_of(origin)
        if conflict is None:
            assert noted is not None
            if not same_scans or not self._is_in_scheme(noted.note) or self._lacks_companion(files):
                return None
            about["mask_digest"] = earlier.remove_copied_text(self._probabilities_name(earlier.case))
            if not self.only_mask:
                is_as_read = about["mask_digest"] == earlier.digest
                earlier.keep_record(origin, self._whole_etags(files, earlier) if is_as_read else {})
            return earlier.intact_row() | about | {"reused": True}
        if overwrite:
            return None
        if noted and same_scans and not noted.intact:
            return self.corrected_row(files, earlier) | about
        message = f"{earlier.path} {conflict}, so it was left alone. Choose another OUT, or add --overwrite."
        # Figures are shown only if they are this case's. They name the model that made them.
        figures = noted.row if noted and same_scans else {}
        return figures | about | {"status": "failed", "message": message, "review": None, "review_reason": None}

    def _is_in_scheme(self, note: Mapping[str, Any]) -> bool:
        if note["labels"] != self.written.name:
            return False
        return "task" not in note or Task.model_validate(note["task"]) == self.written.with_sequences(())

    def corrected_row(self, files: CaseFiles, earlier: EarlierMask) -> Row:
        """The picture shows the model's mask, and so it goes. The DICOM-SEG follows the correction."""
        assert earlier.file is not None
        outputs, seg_name = OutputFolder(self.out), self._seg_name(files.name)
        row: Row = earlier.corrected_row() | {"mask_digest": earlier.digest}
        if not self.only_mask:
            outputs.remove(figure_name(files.name))
        if series := _series_of_mask(files):
            try:
                mask = mask_of(earlier.file, earlier.noted)
                task, model = mask.task or self.written, row["model"]
                outputs.write(
                    seg_name, encode_dicom_seg(series, task, mask.labels, mask.affine, model=model, corrected=True)
                )
            except InputError as error:
                outputs.remove(seg_name)
                row["message"] += f" It has no DICOM-SEG. {explain(error)}"
        return row

    def end(self, result: Segmentation, carried: Any) -> Row:
        """The mask goes first: nothing else can then cost it, and whoever wrote it also writes what belongs to it."""
        plan: _Plan = carried
        name, origin, outputs = plan.files.name, plan.origin, OutputFolder(self.out)
        path = self.mask_path(name)
        guessed = guess_note(result.grid_labels, result.task, result.row)
        content = result.encode({**origin.noted, "sequences": list(plan.files.scans), **guessed})
        # A new mask needs no lock: it replaces nothing, and of several rivals exactly one creates it.
        is_new = self._is_new(plan.files) and storage.create_bytes(path, content)
        if not is_new and not self._put_mask(name, content, plan.replaces):
            rival = EarlierMask.read(path, name)
            if row := rival and self._row_without_work(plan.files, rival, origin, overwrite=False):
                return row
            # Since the listing, an attempt at this very mask may have been killed before it wrote the probabilities.
            is_this = rival and rival.noted and rival.is_of(origin) and self._is_in_scheme(rival.noted.note)
            if not (rival and is_this and self._put_mask(name, content, rival.digest)):
                raise InputError(
                    f"{path} was written by something else meanwhile, so it was left alone. Predict again."
                )
        row = result.row | {"input": origin.input, "mask_digest": hashlib.sha256(content).hexdigest()}
        row[LESION_ROWS] = result.lesions.rows
        companions = {}
        if self.probabilities:
            companions[self._probabilities_name(name)] = result.case.frame.encode(result.probabilities)
        if series := _series_of_mask(plan.files):
            try:
                companions[self._seg_name(name)] = encode_dicom_seg(
                    series, result.task, result.grid_labels, result.grid.affine, model=self.description.id
                )
            except InputError as error:  # The mask stands without it, and the next `predict` tries again.
                row["message"] = explain(error)
        if not self.only_mask:
            row["replaced_another_case"] = plan.replaces_another_case
            try:
                companions[figure_name(name)] = picture_of(result)
            except Exception as error:  # The mask stands without its picture.
                row["message"] = f"{row.get('message', '')} No picture: {explain(error)}".lstrip()
            self._keep_record(plan, content, companions, digest=row["mask_digest"])
        for companion, data in companions.items():
            (outputs.write_new if is_new else outputs.write)(companion, data)
        return row

    def _keep_record(self, plan: _Plan, mask: bytes, companions: Mapping[str, bytes], *, digest: str) -> None:
        """Where S3 gives other ETags than the usual ones, the next `predict` reads the files and records theirs."""
        name, path = plan.files.name, self.mask_path(plan.files.name)
        with storage.holding(known={path: storage.Held(mask)}):
            file = images.read(path)
        results = {_mask_name(name): mask, **companions} if storage.is_remote(path) else {}
        if (note := file.note()[0]) and note.get("input") == plan.origin.input:
            etags = {result: storage.usual_etag(data) for result, data in results.items()}
            keep_record(name, file, note, asdict(plan.origin), digest=digest, etags=etags)

    def _put_mask(self, name: str, content: bytes, replaces: str | None) -> bool:
        """Write the mask, unless another command or the user has written to its place since `begin` looked."""
        path = self.mask_path(name)
        # What belongs to an earlier mask would mislead beside this one, also after a kill.
        outdated = [
            self._probabilities_name(name),
            self._seg_name(name),
            *([] if self.only_mask else [figure_name(name)]),
        ]
        with locked(path):
            try:
                if storage.digest(path) != replaces:
                    return False
            except FileNotFoundError:
                replaces = None
            for companion in outdated:
                OutputFolder(self.out).remove(companion)
            if replaces is None:
                return storage.create_bytes(path, content)
            storage.write_bytes(path, content)
        return True

    def mask_path(self, name: str) -> str:
        return storage.join(self.out, self.only_mask) if self.only_mask else mask_path(self.out, name)

    def _result_paths(self, files: CaseFiles) -> list[str]:
        name = files.name
        companions = [
            figure_name(name),
            self._probabilities_name(name),
            *([self._seg_name(name)] if files.series else []),
        ]
        return [self.mask_path(name), *(storage.join(self.out, companion) for companion in companions)]

    def _wanted_names(self, files: CaseFiles) -> list[str]:
        """The files beside its mask without which a case is not finished."""
        probabilities = [self._probabilities_name(files.name)] if self.probabilities else []
        return [*probabilities, *([self._seg_name(files.name)] if _series_of_mask(files) else [])]

    def _seg_name(self, name: str) -> str:
        return f"{self.only_mask.removesuffix('.nii.gz')}.dcm" if self.only_mask else f"dicom/{name}.dcm"

    def _probabilities_name(self, name: str) -> str:
        if self.only_mask:
            return f"{self.only_mask.removesuffix('.nii.gz')}_probabilities.nii.gz"
        return f"probabilities/{name}_probabilities.nii.gz"

    def _lacks_companion(self, files: CaseFiles) -> bool:
        """Whether a wanted file is not there, the picture is damaged, or the DICOM-SEG is of an undone correction."""
        outputs = OutputFolder(self.out)
        if not all(map(outputs.has, self._wanted_names(files))):
            return True
        if _series_of_mask(files) and b"SEMIAUTOMATIC" in (outputs.read(self._seg_name(files.name)) or b""):
            return True
        return not self.only_mask and outputs.is_damaged(figure_name(files.name))


def _series_of_mask(files: CaseFiles) -> Series | None:
    """The DICOM series on whose grid the mask lies."""
    return files.series.get(files.scans[reference_sequence(files.scans)])


def _etags(files: CaseFiles) -> Mapping[str, str | None]:
    return files.etags if isinstance(files, _ListedCase) else {}


def _mask_name(case: str) -> str:
    return mask_path("", case)
