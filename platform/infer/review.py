"""Checks of a finished mask. docs/checks.md explains each reason. No option silences them."""

from collections.abc import Mapping
from statistics import fmean

from omtseg.omt import CubeMap

REVIEW_DOUBT = 0.135  # chosen on validation cases: docs/benchmarks.md
REVIEW_FOLDED_SHARE = 1e-3
LARGEST_TUMOUR_ML = 450
LARGEST_TUMOUR_SHARE = 0.3


def review_volume(tumour_ml: float, brain_ml: float) -> list[str]:
    if not tumour_ml:
        return ["nothing detected"]
    if tumour_ml > min(LARGEST_TUMOUR_ML, LARGEST_TUMOUR_SHARE * brain_ml):
        return [f"the tumour is implausibly large: {tumour_ml:,.0f} mL, or {tumour_ml / brain_ml:.0%} of the brain"]
    return []


def review_map(cube_map: CubeMap, folds: int) -> list[str]:
    coarse = cube_map.diagnostics.get("level", 0) < cube_map.diagnostics.get("target_level", 0)
    return ["the map is poor"] if coarse or folds > REVIEW_FOLDED_SHARE * cube_map.size**3 else []


def review_networks(*, net0_found_tumour: bool, doubts: Mapping[str, float]) -> list[str]:
    reasons = []
    if not net0_found_tumour:
        reasons.append("Net0 found nothing")
    if fmean(doubts.values()) > REVIEW_DOUBT:
        regions = [region for region, doubt in doubts.items() if doubt > REVIEW_DOUBT]
        reasons.append(f"the networks are unsure of {', '.join(regions)}")
    return reasons
