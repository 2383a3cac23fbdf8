"""What one series is, by its own header: FLAIR, T1-weighted, T2-weighted, or something that is not segmented.

Timings decide where they are stated, since descriptions are typed by people, in any language. Whether a T1-weighted
series has contrast is a question about the whole study, which `contrast` answers.
"""

import re
import unicodedata
from typing import NamedTuple

from omtseg.data.find.dicom.headers import Acquisition

UNKNOWN = "unknown"  # an MR series that might be any sequence
LOCALISER = "a localiser"
PERFUSION = "perfusion"

# What is never used, with the values of ImageType and the whole words of a description that say so.
_IGNORED = {
    LOCALISER: (
        {"LOCALIZER"},
        r"locali[sz]\w*|loc|locator|scout|aa ?head\w*|aa ?scout|survey|smart ?brain|pilot|scano\w*|reperage|ubersicht"
        r"|centratura|3 ?pl(ane?s?)?|tri ?planar|定位",
    ),
    "a calibration scan or a field map": (
        {"FIELD_MAP", "B0", "B1"},
        r"calib\w*|cal|ref ?scan|field ?map\w*|b [01] ?map|shim\w*|map",
    ),
    "diffusion": (
        {"DIFFUSION", "ADC", "TRACEW", "FA", "EADC"},
        r"[de]?dwi|dti|dki|dif+u\w*|diff|[de]?adc|tracew?|resolve|b [1-9]\d00",
    ),
    PERFUSION: ({"PERFUSION", "ASL"}, r"perf\w*|pwi|dsc|dce|p?c?asl|r?cb[vf]|mtt|ttp|dyn\w*"),
    "functional MRI": ({"FMRI"}, r"f ?mri|bold"),
    "angiography": ({"ANGIO", "TOF", "FLOW_ENCODED"}, r"tof|mr[av]|angio\w*|veno\w*|pca|twist|tricks|cow"),
    "susceptibility-weighted": (
        {"SWI", "T2_STAR"},
        r"swip?|e?swan|t 2 ?(\*|star)|ha?emo|fsbb|medic|merge|t 2 w? ?(ffe|gre)",
    ),
    "a phase, real or imaginary image": ({"P", "PHASE", "PHASE MAP", "I", "IMAGINARY"}, r"pha"),
    "a fat or opposed-phase image": ({"FAT", "F", "OPP_PHASE", "OUT_PHASE", "OP"}, r"dixon (f|opp)|fat only"),
    "a projection, subtraction or screen capture": (
        {"MIP", "MINIP", "MNIP", "MAXIMUM", "PROJECTION IMAGE", "PJN", "SUB", "SUBTRACTION", "SCREEN SAVE", "MOSAIC"},
        r"m(in)?ip|subs?|sous?traction|subtra\w*|screen ?save|posdisp",
    ),
    "an inversion recovery of another kind": ({"STIR"}, r"stir|dir|psir|fgatir|inv [12]"),
    "a sequence for fluid spaces": (set(), r"ciss|fiesta|b ?ffe|trufi\w*|true ?fisp|drive"),
    "spectroscopy": ({"SPECTROSCOPY"}, r"svs|csi|mrs|spectro\w*"),
}
_SPINE = r"[ctl]? ?spine|cervical|thoracic|lumbar|[hbl]ws|rachis|columna|neck"
_OTHER_BODY_PART = re.compile(r"[CTLS]*SPINE|ABDOMEN|PELVIS|CHEST|BREAST|HEART|LIVER|PROSTATE|KNEE|SHOULDER|HIP")
_HEAD = r"brain|head|cerebr\w*|kopf|schadel|crane\w*|encefalo"
_DESCRIBED = (
    ("t1", r"t 1|mp ?rage|f?spgr|bravo|tfe|vibe"),  # a T1 FLAIR is T1-weighted
    ("flair", r"\w*flair|dark ?fluid|da ?fl"),
    ("t2", r"t 2"),
)
_DECLARED = {"T1": "t1", "FLUID_ATTENUATED": "flair", "T2": "t2"}  # AcquisitionContrast, in enhanced files


class Verdict(NamedTuple):
    sequence: str | None  # None for a series that is not used
    reason: str


def words_of(text: str) -> str:
    """A description in lower case, without accents, and with a space wherever a word or a number ends."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", text)
    plain = "".join(letter for letter in unicodedata.normalize("NFKD", spaced) if not unicodedata.combining(letter))
    # The Cyrillic т looks like a T, and Russian descriptions have either.
    return " ".join(re.findall(r"[a-z]+|[^\W\d_a-z]+|\d+|[+*/]", re.sub(r"т(?=[12])", "t", plain.casefold())))


def says(words: str, pattern: str) -> str | None:
    """The first whole words in `words` that match `pattern`."""
    match = re.search(rf"(?<!\S)(?:{pattern})(?!\S)", words)
    return match[0] if match else None


def described(acquisition: Acquisition) -> str:
    """The words of the series' description, or of its protocol's name if it has none."""
    return words_of(acquisition.description or acquisition.protocol)


def is_derived(acquisition: Acquisition) -> bool:
    return bool({"DERIVED", "MPR", "REFORMATTED"} & set(acquisition.image_type))


def weighting(acquisition: Acquisition) -> Verdict:
    """`flair`, `t1` with or without contrast, `t2`, UNKNOWN, or None.

    Example:
        >>> weighting(Acquisition(repetition_ms=9000, echo_ms=120, inversion_ms=2500))
        Verdict(sequence='flair', reason='TR 9000, TE 120, TI 2500 ms')
    """
    if acquisition.modality != "MR":
        return Verdict(None, f"not MR but {acquisition.modality}")
    words = described(acquisition)
    for kind, (image_types, pattern) in _IGNORED.items():
        if image_types.intersection(acquisition.image_type) or says(words, pattern):
            return Verdict(None, kind)
    if acquisition.b_value or re.search(r"ep_?b\d", acquisition.pulse_sequence):
        return Verdict(None, "diffusion")
    if "EP" in acquisition.techniques:
        return Verdict(None, "echo-planar, as for diffusion or perfusion")
    if (says(words, _SPINE) or _OTHER_BODY_PART.fullmatch(acquisition.body_part)) and not says(words, _HEAD):
        return Verdict(None, "not of the head")
    named = next((sequence for sequence, pattern in _DESCRIBED if says(words, pattern)), None)
    declared = next((sequence for value, sequence in _DECLARED.items() if value in acquisition.image_type), None)
    if timed := _by_timings(acquisition, said_flair="flair" in (named, declared)):
        return timed
    if named or declared:
        return Verdict(named or declared, "its description" if named else "its image type")
    return Verdict(UNKNOWN, "neither its timings nor its description name a sequence")


def _by_timings(acquisition: Acquisition, *, said_flair: bool) -> Verdict | None:
    repetition, echo, inversion = acquisition.repetition_ms, acquisition.echo_ms, acquisition.inversion_ms
    if not (repetition and echo):
        return None
    timings = f"TR {repetition:.5g}, TE {echo:.3g}{f', TI {inversion:.4g}' if inversion else ''} ms"
    is_gradient_echo = "GR" in acquisition.techniques and "SE" not in acquisition.techniques
    if is_gradient_echo or repetition < 100:
        if echo > 12:
            return Verdict(None, f"susceptibility-weighted: {timings}")
        if repetition < 15 and not inversion and (acquisition.flip_degrees or 0) >= 35:
            return Verdict(None, f"a balanced steady-state sequence: {timings}")
        return Verdict("t1", timings)
    if inversion and 50 < inversion < 400:
        return Verdict(None, f"STIR: {timings}")
    if echo < 45:
        if repetition <= 1000 or (inversion and 400 <= inversion <= 1500):
            return Verdict("t1", timings)
        return Verdict(None, f"proton density: {timings}") if repetition >= 1800 and not inversion else None
    if inversion and inversion >= 1300:
        return Verdict("flair", timings)
    if repetition < 1000 or (inversion and inversion >= 400):
        return None
    # Some scanners and some anonymisers leave out the inversion time.
    if said_flair or ("IR" in acquisition.techniques and repetition >= 4500):
        return Verdict("flair", f"{timings}, and {'called FLAIR' if said_flair else 'an inversion pulse'}")
    return Verdict("t2", timings)
