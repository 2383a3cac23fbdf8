"""Recognising a result by its content alone: the first release kept no receipts, and a copy may leave them behind.

Each test is as strict as the format allows. A file that fails it counts as the user's, which costs nothing.
"""

import gzip
import io
import json
import re
import zlib
from collections.abc import Callable

import deflate

from omtseg.storage.tables import decode_csv, encode_csv

_MAX_UNPACKED_BYTES = 1 << 29
_SCORES = ("dice", "hd95", "lesion_dice", "lesion_hd95")
_HEADERS = {
    "scores.csv": "case,region,rule,dice,hd95,sensitivity,specificity,lesion_dice,lesion_hd95,lesions_found,"
    "lesions_missed,lesions_false,precision,predicted_ml,true_ml,status,trained_on,message(,split(,group)?)?",
    "summary.csv": "region,metric,mean,median,low,high,expected,scored,missing,failed,trained_on,rule"
    "(,sd,q1,q3,split,cases,patients,not_assessed,worst_case_mean)?",
    "comparison.csv": "region,metric,mean,against_mean,difference,low,high,better,worse,cases,rule"
    "(,p,p_holm,not_assessed,against,split,group)?",
    "differences.csv": "case,region,rule,"
    + "".join(f"{score},against_{score},{score}_difference," for score in _SCORES)
    + "status,against_status(,against,split)?",
    "validation.csv": r"case,fold,split,dice_WT,dice_TC,dice_ET(,(doubt|status|message|before_dice_\w\w|not_assessed|"
    r"patient|(hd95|sensitivity|specificity|precision|lesion_(dice|hd95)|lesions_(found|missed|false)|\w+_ml)_\w\w))+",
    "history.csv": r"(trial,)?fold,network(,(epoch|planned_epochs|step|loss|learning_rate|dice|dice_\w\w|\w*seconds))+",
    "trials.csv": r"trial,status,dice,epochs,([\w.]+,)*dice_WT,dice_TC,dice_ET,message",
}
_STATUS_KEYS = {
    "format",
    "command",
    "settings",
    "versions",
    "start",
    "seconds",
    "outcome",
    "error",
    "notes",
    "failures",
}
_PHANTOMS_DESCRIPTION = {
    "labels": {"0": "background", "1": "non-enhancing core", "2": "oedema", "3": "enhancing tumour"}
}
_MODEL_CARD = r"""# omtseg model `\w+`

Segments gliomas in brain MRI \([\w, ]+\), and writes `[\w-]+` labels\.

    omtseg predict THIS_FOLDER SCANS OUT

## Intended use

Research only, never diagnosis or treatment\. Scans must be pre-operative, co-registered and skull-stripped\.
Expect lower scores on other scanners, populations and tumour types than it was trained on\.

## Training

\d+ cases of \d+ patients, with the network `\S+` in the view `\S+`\. It averages \d+ fold\(s\)\.\
( It was fine-tuned from the model `\w+`\.)?
It stores one-way fingerprints of those scans, so that they are never scored as new, and no name or path\.

## Scores

((\|.*\|\n)+\nMean Dice on the scans' own grids\. Validation cases also chose the checkpoints, \
so they flatter a little|None: no case was held out)\.

## Settings

```yaml
[^`#]*```

Made with (\w+ \S+ ?)*\.

## Citations

Cite the data that it was trained on, under that data's own terms, and the method:

- omtseg, in the version above\.
(- (Lin et al\., \*.*\*, 2022|Gammoudi, .* 2024|Wu et al\., \*.*\*, 2024|\*Research and .* Learning\*)\.\n)*\
""".replace("\\\n", "")


def written_before_receipts(name: str, content: bytes) -> bool:
    """Whether `content` is what omtseg writes under `name`, a path within a folder of results."""
    try:
        if name in _HEADERS:
            return _is_table(content, _HEADERS[name])
        return any(re.fullmatch(pattern, name) and test(content) for pattern, test in _TESTS.items())
    except (ValueError, TypeError, OSError, EOFError, RecursionError, zlib.error):
        return False


def _is_table(content: bytes, header: str) -> bool:
    """Our columns and no others, in a form that no spreadsheet or editor has changed."""
    first_line = content.partition(b"\r\n")[0].decode()
    if not re.fullmatch(header, first_line) or re.search(rb",(TRUE|FALSE),", content):
        return False
    return encode_csv(decode_csv(content, "The table")) == content


def _is_status(content: bytes) -> bool:
    status = json.loads(content)
    return isinstance(status, dict) and status.keys() - {"task"} == _STATUS_KEYS


def _is_quality(content: bytes) -> bool:
    figures = json.loads(content)
    return isinstance(figures, dict) and {"seconds", "folds", "mass_error"} <= figures.keys()


def _is_report(content: bytes) -> bool:
    return re.search(
        "<title>.* · omtseg \\w*</title>".encode(), content[:2000]
    ) is not None and content.rstrip().endswith(b"</html>")


def _is_best_trial(content: bytes) -> bool:
    return re.fullmatch(rb"# Trial \d+, with a validation Dice of \S+\.\npreset: [^#]*", content) is not None


def _is_model_card(content: bytes) -> bool:
    return re.fullmatch(_MODEL_CARD, content.decode()) is not None


def _is_picture(content: bytes) -> bool:
    """One that holds the page's views, or of an earlier size and without the metadata of cameras and editors."""
    from PIL import Image

    if content.startswith(b"\xff\xd8") and b"omtseg views 1\n" in content[:64]:
        return content.endswith(b"\xff\xd9")
    with Image.open(io.BytesIO(content), formats=("JPEG", "PNG")) as image:
        return image.size in _PICTURE_SIZES[str(image.format)] and all(
            str(key).startswith("jfif") for key in image.info
        )


def _is_cube(content: bytes) -> bool:
    shape, _, rows = _nifti_layout(content)
    return len(set(shape[:3])) == 1 and rows == (1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 0)


def _is_probabilities(content: bytes) -> bool:
    shape, datatype, _ = _nifti_layout(content)
    return shape[3:] == (3,) and datatype == "float32" and _packed_by_libdeflate(content)


def _is_phantom(content: bytes) -> bool:
    return _nifti_layout(content)[0] == (48, 56, 48) and _packed_by_libdeflate(content)


def _is_phantoms_description(content: bytes) -> bool:
    return bool(json.loads(content) == _PHANTOMS_DESCRIPTION)


def _packed_by_libdeflate(content: bytes) -> bool:
    """Its stream for one content differs from that of zlib, which nibabel and ITK use."""
    unpacked = gzip.GzipFile(fileobj=io.BytesIO(content)).read(_MAX_UNPACKED_BYTES)
    return any(deflate.gzip_compress(unpacked, level) == content for level in (1, 4))


def _nifti_layout(content: bytes) -> tuple[tuple[int, ...], str, tuple[float, ...]]:
    """The shape, the voxels' type and the sform's rows."""
    from nibabel import Nifti1Header, Nifti2Header

    start = gzip.GzipFile(fileobj=io.BytesIO(content)).read(Nifti2Header.sizeof_hdr)
    kind = Nifti2Header if start[4:7] == b"n+2" else Nifti1Header
    if not kind.may_contain_header(start):
        raise ValueError("not a NIfTI file")
    header = kind(start[: kind.sizeof_hdr], check=False)  # type: ignore[no-untyped-call]
    return header.get_data_shape(), header.get_value_label("datatype"), tuple(header.get_sform()[:3].ravel())


_PICTURE_SIZES = {"JPEG": [(672, 224), (896, 224)], "PNG": [(1328, 756)]}
_TESTS: dict[str, Callable[[bytes], bool]] = {
    r"status\.json": _is_status,
    r"report\.html": _is_report,
    r"best\.yaml": _is_best_trial,
    r"(.*/)?README\.md": _is_model_card,
    r"figures/.*\.jpg|cube\.png": _is_picture,
    r"probabilities/.*_probabilities\.nii\.gz": _is_probabilities,
    r"cube(_labels)?\.nii\.gz": _is_cube,
    r"quality\.json": _is_quality,
    r"phantoms/(train|test)/phantom-[\d-]+/phantom-[\d-]+_\w+\.nii\.gz": _is_phantom,
    r"phantoms/(train|test)/phantom-[\d-]+/dataset\.json": _is_phantoms_description,
}
