"""Sort DICOM files into series, and series into studies with names."""

import itertools
import re
import string
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from omtseg import storage
from omtseg.data.find.dicom import identity, sources
from omtseg.data.find.dicom.headers import (
    SIGNATURE_BYTES,
    START_BYTES,
    Header,
    Slice,
    describe,
    looks_like_dicom,
    quietly,
    read_header,
    read_slices,
)
from omtseg.data.find.dicom.stack import Stack, stack_of
from omtseg.data.find.dicom.weighting import weighting
from omtseg.data.find.files import Problem
from omtseg.data.find.grouping import layout
from omtseg.data.find.names import image_stem
from omtseg.errors import InputError

MAX_FILES = 2_000_000
_SAMPLED_FOLDERS = 30
_SAMPLED_ZIPS = 10
_MOST_ECHOES = 8  # or kinds of image, in a series that is taken apart


@dataclass(frozen=True)
class Scan:
    """A series, or one echo or kind of image in a series that has several."""

    header: Header
    stack: Stack
    archive: str | None
    label: str = ""  # its number, with a letter if the study has that number twice


@dataclass(frozen=True)
class Study:
    name: str
    patient: str
    visit: str  # its date, with the time if the patient has two studies of that day
    header: Header  # of its first series
    scans: tuple[Scan, ...]


@dataclass
class Sorted:
    studies: list[Study] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    damaged: int = 0  # files that cannot be read, and that no series is known to lack
    unopened: int = 0  # archives that are not zips, or that lie in one


def sort_dicom(root: str, files: Iterable[str]) -> Sorted:
    """The studies among the `files` below `root`, whatever their names. Zips are looked into."""
    paths = [path for path in files if layout.visible_parts(root, path) and not image_stem(path)]
    loose = [path for path in paths if not sources.is_zip(path)]
    found = Sorted(unopened=sum(map(sources.is_archive, loose)))
    scans = _read_scans(sources.Source(), loose, None, found)
    zips = list(filter(sources.is_zip, paths))
    for number, archive in enumerate(zips, 1):
        try:
            with sources.opened(archive) as source:
                scans += _read_zip(source, archive, found)
        except storage.OutageError:
            raise
        except InputError as error:
            found.problems.append(Problem(f"zip {number}", f"zip {number} of {len(zips)}, in order of name: {error}"))
    found.studies = _named(scans)
    return found


def has_dicom(files: Collection[str]) -> bool:
    """A quick guess, from the names and from a sample of the files. A zip on S3 is not downloaded for it."""
    if _seems_dicom(sources.Source(), files):
        return True
    zips = (file for file in files if sources.is_zip(file) and not storage.is_remote(file))
    for archive in itertools.islice(zips, _SAMPLED_ZIPS):
        with suppress(InputError), sources.opened(archive) as source:
            if _seems_dicom(source, _members(source)):
                return True
    return False


def _seems_dicom(source: sources.Source, files: Collection[str]) -> bool:
    if any(_is_called_dicom(file) or storage.name(file).upper() == "DICOMDIR" for file in files):
        return True
    by_folder = defaultdict(list)
    for file in filter(_is_numbered, files):
        by_folder[storage.parent(file)].append(file)
    for own in sorted(by_folder.values(), key=len, reverse=True)[:_SAMPLED_FOLDERS]:
        with suppress(InputError):
            if looks_like_dicom(source.read(own[len(own) // 2], SIGNATURE_BYTES)):
                return True
    return False


def _members(source: sources.Source) -> list[str]:
    assert source.archive
    members = (name for name in source.archive.namelist() if not name.endswith("/"))
    return [name for name in members if layout.visible_parts("", name.removeprefix("./"))]


def _read_zip(source: sources.Source, archive: str, found: Sorted) -> list[Scan]:
    """Raises InputError for a zip that gives no scans, and may yet hold some."""
    members = _members(source)
    scans = _read_scans(source, members, archive, found)
    inner = sum(map(sources.is_archive, members))
    if not scans:
        if inner:
            raise InputError(f"it holds {inner} further archive(s), which are not opened. Unpack it first.")
        for member in members:  # for the cause, if they could not be read
            source.read(member, SIGNATURE_BYTES)
    found.unopened += inner
    return scans


def _read_scans(source: sources.Source, files: list[str], archive: str | None, found: Sorted) -> list[Scan]:
    if len(files) > MAX_FILES:
        raise InputError(f"There are over {MAX_FILES:,} files, the limit for a search for DICOM. Give a part of them.")

    def start_of(file: str) -> bytes | None:
        try:
            return source.read(file, START_BYTES)
        except storage.OutageError:
            raise
        except InputError:
            return None

    starts = zip(files, source.each(start_of, files), strict=True)
    leading = []
    for file, start in starts:  # so that the libraries are needed only if there is DICOM
        leading.append((file, start and start[:SIGNATURE_BYTES]))
        if start and looks_like_dicom(start):
            leading[-1] = file, start
            break
    else:
        return []
    by_series: dict[tuple[bytes, ...], dict[object, Slice]] = defaultdict(dict)
    lost: Counter[str] = Counter()
    with quietly():
        for file, start in itertools.chain(leading, starts):
            try:
                if not (start and looks_like_dicom(start)):
                    lost[storage.parent(file)] += _is_called_dicom(file) or (not start and _is_numbered(file))
                elif read := read_slices(source, file, start):
                    for frame, one in enumerate(read[1]):  # a copy of a file counts once
                        by_series[read[0]].setdefault((one.instance or file, frame, one.position, one.variant), one)
            except storage.OutageError:
                raise
            except InputError:
                lost[storage.parent(file)] += 1
        series_in = Counter(folder for slices in by_series.values() for folder in _folders(slices.values()))
        scans = []
        for slices in by_series.values():
            lacking = sum(lost.pop(folder, 0) for folder in _folders(slices.values()) if series_in[folder] == 1)
            for stack in _stacks(list(slices.values())):
                if lacking:
                    stack = replace(stack, fault=f"has {lacking} file(s) in its folder that cannot be read")
                try:
                    scans.append(Scan(describe(read_header(source, stack.files[0])), stack, archive))
                except storage.OutageError:
                    raise
                except InputError:
                    found.damaged += len(stack.files)
    found.damaged += lost.total()
    return scans


def _is_called_dicom(file: str) -> bool:
    return file.lower().endswith((".dcm", ".ima", ".dicom"))


def _is_numbered(file: str) -> bool:
    """Whether a file is named as slices are: IM0042, or by a UID."""
    return bool(re.search(r"\d[^./]*\Z", file.rpartition("/")[2]))


def _folders(slices: Iterable[Slice]) -> set[str]:
    return {one.file.rpartition("/")[0] or "." for one in slices}


def _stacks(slices: list[Slice]) -> list[Stack]:
    """A series' one stack, or one for each echo and kind of image if those share their positions."""
    whole = stack_of(slices)
    parts = defaultdict(list)
    for one in slices:
        parts[one.variant].append(one)
    if whole.volumes > 1 and 1 < len(parts) <= _MOST_ECHOES:
        stacks = [stack_of(parts[variant]) for variant in sorted(parts)]
        if len({stack.shape for stack in stacks}) == 1:
            return stacks
    return [whole]


def _named(scans: list[Scan]) -> list[Study]:
    by_study: dict[object, dict[object, Scan]] = defaultdict(dict)
    for scan in scans:
        # A zip beside its unpacked folder holds the same series again.
        same = (scan.header.series_uid, scan.header.acquisition, replace(scan.stack, files=()))
        person = scan.header.person
        by_study[person.id or person.name, scan.header.study_uid, scan.header.study_date].setdefault(same, scan)
    groups = sorted(
        (list(study.values()) for study in by_study.values()), key=lambda own: identity.chronologically(own[0].header)
    )
    by_day: dict[tuple[str, object], list[list[Scan]]] = defaultdict(list)
    for patient, group in zip(identity.name_patients([group[0].header for group in groups]), groups, strict=True):
        by_day[patient, group[0].header.study_date].append(group)
    studies, taken = [], Counter[str]()
    for (patient, day), same_day in by_day.items():
        visits = [list(itertools.chain(*same_day))] if day and _are_one_visit(same_day) else same_day
        for group in visits:
            header = group[0].header
            name, visit = identity.case_name(patient, header), identity.shown_date(header)
            if visit and len(visits) > 1 and header.study_s is not None:
                visit += "T{:02}{:02}".format(*divmod(int(header.study_s) // 60, 60))
            taken[name] += 1
            name += f"_{taken[name]}" if taken[name] > 1 else ""
            studies.append(Study(name, patient, visit, header, tuple(_labelled(group))))
    return sorted(studies, key=lambda study: study.name)


def _are_one_visit(studies: Sequence[list[Scan]]) -> bool:
    """Whether a patient's studies of one day complement each other.

    Some sites book the scans with contrast as a study of their own, and some anonymisers make a study of each series.
    Two studies that each have a FLAIR or a T2, as before and after surgery, are two visits.
    """
    held = Counter(
        name for study in studies for name in {weighting(scan.header.acquisition).sequence for scan in study}
    )
    return held["flair"] <= 1 and held["t2"] <= 1 and bool(held["flair"] or held["t2"] or len(studies) == 1)


def _labelled(scans: list[Scan]) -> Iterator[Scan]:
    def order(scan: Scan) -> tuple[object, ...]:
        acquisition = scan.header.acquisition
        return acquisition.number or 0, acquisition.start_s or 0, acquisition.echo_ms or 0, scan.header.series_uid

    for number, namesakes in itertools.groupby(sorted(scans, key=order), lambda scan: order(scan)[0]):
        group = list(namesakes)
        letters = (
            "".join(word)
            for size in itertools.count(1)
            for word in itertools.product(string.ascii_lowercase, repeat=size)
        )
        for scan, letter in zip(group, letters, strict=False):
            yield replace(scan, label=f"{number}{letter if len(group) > 1 else ''}")
