"""A user's own brain masks, which take the place of the brain that omtseg would find."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from omtseg.config.sequences import GAP
from omtseg.data.find import names
from omtseg.data.find.grouping import layout
from omtseg.data.find.grouping.layout import Group
from omtseg.data.find.grouping.unused_labels import Owners

_FILE = re.compile(rf"(?<![a-z])(?:brain|bet){GAP}?masks?(?![a-z])", re.IGNORECASE)
_HEADING = re.compile(rf"brain{GAP}?(?:mask)?(?:{GAP}?(?:file|path))?", re.IGNORECASE)


def names_brain_mask(heading: str) -> bool:
    """Whether a manifest's column, or a key beside those of the sequences, is for the brain mask."""
    return bool(_HEADING.fullmatch(heading.strip()))


def find_brain_masks(
    listing: Mapping[str, list[str]], cases: Sequence[Group], further: tuple[str, ...]
) -> list[str | None]:
    """Each case's brain mask, if it has exactly one. Masks of single sequences, where there are several, are not."""
    masks = {
        path: stem
        for path, parts in listing.items()
        if _FILE.search("/".join(parts[-2:])) and (stem := names.image_stem(parts[-1]))
    }
    own = defaultdict(list)
    if masks:
        owners = Owners(cases, further)
        scans = {path for case in cases for paths in case.files.values() for path in paths}
        for path in masks.keys() - scans:
            if len(indices := owners.of(masks[path], listing[path])[0]) == 1:
                own[min(indices)].append(path)
    chosen = (layout.one_file(own[index]) if own[index] else None for index in range(len(cases)))
    return [file[0] if file else None for file in chosen]
