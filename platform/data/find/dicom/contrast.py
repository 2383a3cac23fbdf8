"""Which of a study's T1-weighted series were acquired after the contrast agent was given.

No one sign can be relied on. The agent's tag is often missing, or present on every series. So descriptions come
first, then the tag if it differs between series, and then the order in time.
"""

import itertools
import re
from collections.abc import Mapping, Sequence

from omtseg.data.find.dicom.headers import Acquisition
from omtseg.data.find.dicom.weighting import PERFUSION, Verdict, described, is_derived, says, words_of

UNCLEAR = "t1 or t1ce"

_NO_OTHER_SENSE = (
    r"(?! ?(op|oper\w*|rt|srs|surg\w*|tx|treat\w*|radi\w*|biops\w*|fossa|fs|fat\w*|sat|spa?ir|fc|flow|mtc?)(?!\S))"
)
_AGENT = (
    r"gd|gad\w*|km|ce|(?<!\d\d )cm|mdc|cte|[ck]ontrast\w*|inj\w*|enhanc\w*|ку|контраст\w*"
    r"|dotarem|magnevist|multihance|prohance|omniscan|clariscan"
)
_EARLIER = r"pre|pra|prae|vor|voor|avant|antes|prima|przed|before|prior|до"
_WITHOUT = r"no|non|not|without|wo|w / o|ohne|sans|sin|sem|senza|zonder|utan|u[dt]en|ilman|bez|без"
_FILLER = r"iv|i v|intraven\w*|to|de|del|di|du|do|produit|meio|medio|mezzo|podaniem|введения"
_DENIED = (
    rf"(({_EARLIER}|{_WITHOUT})( ({_FILLER}))* |pre|non)({_AGENT}|c)|nati[vf]\w*|plain|unenhanced|kontrasts(iz| ı z)"
    r"|натив\w*|\w*(単純|平扫|造影前)\w*"
)
_BEFORE = rf"({_EARLIER}|wo|w / o){_NO_OTHER_SENSE}|s / c|without\Z"
_AFTER = (
    rf"(post|apres){_NO_OTHER_SENSE}|post({_AGENT}|c)|\+ c|c \+|t 1 w? ?c|{_AGENT}"
    r"|c / c|with\Z|\w*(造影|增强|増強)\w*"
)
_MINUS_C = re.compile(r"(^|[\s_(])(-c|c-)($|[\s_)])", re.IGNORECASE)  # `words_of` drops the sign
_SAME_PROTOCOL = 0.1  # the largest relative difference in echo time
_LEAST_PAUSE_S = 120


def said_contrast(acquisition: Acquisition) -> bool | None:
    """Whether the description says with or without contrast. None if it says neither, or both."""
    text = acquisition.description or acquisition.protocol
    words = words_of(re.sub(r"(?i)(?<=t1)w(?=[\s_])", "", text))  # the W of T1W does not mean "with"
    if says(words, r"w ?/? ?wo|wo ?/? ?w|pre ?[/+]? ?post|with and without"):  # the examination's name
        return None
    if says(words, _DENIED) or _MINUS_C.search(text):
        return False
    before, after = bool(says(words, _BEFORE)), bool(says(words, _AFTER))
    return None if before == after else after


def in_time(acquisitions: Sequence[Acquisition]) -> list[tuple[float, int]]:
    """A key for each series that sorts them by their start, and by their number where that does not tell."""
    timed = all(one.start_s is not None for one in acquisitions if not is_derived(one) and one.modality == "MR")
    return [((one.start_s or 0) if timed else 0, one.number or 0) for one in acquisitions]


def tell_contrast(acquisitions: Sequence[Acquisition], verdicts: Sequence[Verdict]) -> list[Verdict]:
    """`verdicts`, with each `t1` decided as `t1`, `t1ce` or UNCLEAR."""
    times = in_time(acquisitions)
    weighted = [at for at, verdict in enumerate(verdicts) if verdict.sequence == "t1"]
    acquired = [
        at for at, one in enumerate(acquisitions) if at in weighted or (one.modality == "MR" and not is_derived(one))
    ]
    known = _stated({at: acquisitions[at] for at in acquired}, verdicts)
    tagged = any(acquisitions[at].has_agent for at in acquired)
    after = [at for at in known if known[at].sequence == "t1ce"]
    before = [at for at in weighted if at in known and at not in after]
    has_t1ce = any(at == other or times[other] < times[at] for at in weighted for other in after)
    for at in weighted:
        if at in known:
            continue
        if earlier := [other for other in after if times[other] < times[at]]:
            known[at] = Verdict("t1ce", f"acquired after series {times[earlier[0]][1]}, which has contrast")
        elif tagged and not acquisitions[at].has_agent:
            known[at] = Verdict("t1", "it names no contrast agent, and others do")
        elif any(times[at] < times[other] for other in before) or has_t1ce:
            known[at] = Verdict("t1", "acquired before any series that has contrast")
    if left := [at for at in weighted if at not in known]:
        repeats = _repeats([*before, *left], acquisitions, times, acquired, tagged=tagged)
        for at in left:
            if any(times[at] >= times[second] for _, second in repeats) or (tagged and before):
                known[at] = Verdict(
                    "t1ce", "acquired after a T1 of the same study, with time for contrast between them"
                )
            elif any(times[at] <= times[first] for first, _ in repeats):
                known[at] = Verdict("t1", "acquired before the T1 was repeated")
            elif len({times[other][0] or times[other] for other in weighted}) == 1 and len(left) == 1:
                known[at] = (
                    Verdict("t1ce", "it names a contrast agent") if tagged else Verdict("t1", "no sign of contrast")
                )
            else:
                known[at] = Verdict(UNCLEAR, "nothing says whether it has contrast")
    return [
        Verdict(known[at].sequence, f"{verdict.reason}; {known[at].reason}") if at in weighted else verdict
        for at, verdict in enumerate(verdicts)
    ]


def _stated(acquired: Mapping[int, Acquisition], verdicts: Sequence[Verdict]) -> dict[int, Verdict]:
    """The series, of any sequence, whose own headers say whether they have contrast."""
    said = {at: said_contrast(one) for at, one in acquired.items()}
    tags = {one.has_agent for one in acquired.values()}
    tag_tells = len(tags) == 2 and not any(one.has_agent and said[at] is False for at, one in acquired.items())
    stated = {}
    for at, one in acquired.items():
        if said[at] is not None:
            stated[at] = Verdict(
                "t1ce" if said[at] else "t1", f"described as {'with' if said[at] else 'without'} contrast"
            )
        elif tag_tells and one.has_agent:
            stated[at] = Verdict("t1ce", "it names a contrast agent, and others do not")
        elif verdicts[at].reason == PERFUSION and says(described(one), "dsc|dce"):
            stated[at] = Verdict("t1ce", "its perfusion needs contrast")
    return stated


def _repeats(
    weighted: list[int],
    acquisitions: Sequence[Acquisition],
    times: list[tuple[float, int]],
    acquired: list[int],
    *,
    tagged: bool,
) -> list[tuple[int, int]]:
    """The one pair of series, if there is one, in which a protocol is repeated as it is after an injection.

    A scan is also repeated when the patient has moved, but then at once. So the study must name an agent, or another
    series must lie between the two.
    """
    pairs = []
    for first, second in itertools.combinations(sorted(weighted, key=times.__getitem__), 2):
        one, other = acquisitions[first], acquisitions[second]
        echoes = (one.echo_ms or 1, other.echo_ms or 1)
        is_repeat = (described(one), one.techniques) == (described(other), other.techniques)
        is_repeat &= max(echoes) <= (1 + _SAME_PROTOCOL) * min(echoes)
        pause_s = times[second][0] - times[first][0]
        is_later = pause_s >= _LEAST_PAUSE_S or (not any(time for time, _ in times) and times[first] < times[second])
        if is_repeat and is_later and (tagged or any(times[first] < times[at] < times[second] for at in acquired)):
            pairs.append((first, second))
    return pairs if len(pairs) == 1 else []
