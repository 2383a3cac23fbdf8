"""What each column of the tables means, as the page explains it."""

from collections.abc import Collection

_SCORES = {
    "dice": "Twice the overlap with the reference, over the sum of both volumes: 1 is perfect, and 0 is no overlap",
    "hd95": "95% of each surface lies within this many mm of the other. It is 374 if only one mask is empty",
    "sensitivity": "The share of the reference that the prediction covers",
    "specificity": "The share of the voxels outside the reference that are also outside the prediction",
    "precision": "The share of the prediction that lies in the reference",
    "lesion_dice": "Dice, averaged over the lesions. A missed or false lesion scores 0",
    "lesion_hd95": "HD95 in mm, averaged over the lesions. A missed or false lesion scores 374",
    "lesions_found": "Lesions of the reference that the prediction touches",
    "lesions_missed": "Lesions of the reference that the prediction does not touch",
    "lesions_false": "Pieces of the prediction that touch no lesion of the reference",
    "predicted_ml": "The predicted volume, in mL",
    "true_ml": "The reference's volume, in mL",
}
_REGIONS = {
    "WT": "the whole tumour",
    "TC": "the tumour core",
    "ET": "enhancing tumour",
    "RC": "the resection cavity",
}
_MEANINGS = {
    **_SCORES,
    "case": "One set of scans. A name that is a link leads to its pictures",
    "status": "How the case ended",
    "review": "Whether a check asks that somebody look at this case",
    "doubt": "The model's own guess at its error, from 0 to 1: one minus the Dice that it expects",
    "patient": "Whose scans these are",
    "time_point": "When they were taken, as the data set names it",
    "visit_number": "The case's place in time among its patient's cases",
    "days_since_first": "Days since the patient's first time point",
    "lesions": "How many separate pieces the mask has",
    "lesion": "The piece's number in its mask. 1 is the largest",
    "longest_mm": "The longest distance across the piece, in any direction",
    "rano_long_mm": "The longest diameter of enhancing tumour, in the axial slice where its product is largest",
    "rano_short_mm": "The longest diameter at right angles to that one, in the same slice",
    "rano_product_mm2": "The product of the two diameters, by which the RANO criteria follow a tumour",
    "rano_measurable": "Whether both diameters reach 10 mm and two slice thicknesses, as RANO asks",
    "side": "The patient's side on which the piece lies",
    "position": "Where the piece lies from the centre of the brain",
    "x_mm": "The piece's centre in the scanner's coordinates, towards the patient's right",
    "y_mm": "The piece's centre in the scanner's coordinates, towards the front",
    "z_mm": "The piece's centre in the scanner's coordinates, towards the top of the head",
    "confidence": "The model's mean probability of tumour within the piece, from 0 to 1",
    "preparation": "How raw scans were prepared: which gave the brain's outline, and how far registration moved each",
    "agreement": "How well the predictions that were averaged agree with the first of them, as Dice",
    "sequences": "The scans that the mask was made from",
    "not_assessed": "Regions that cannot be judged without a sequence that this case lacks. Their cells are blank",
    "removed_pieces": "How many small or unlikely pieces the clean-up removed from the mask",
    "removed_ml": "The volume of the pieces that the clean-up removed, in mL",
    "et_removed_ml": "Enhancing tumour that the clean-up took for noise and relabelled, in mL",
    "folds": "Cells that the map from the brain to the cube turns inside out. A good map has few or none",
    "mass_error": "How far the map is from giving each part of the brain its intended share of the cube. 0 is exact",
    "enlarged_ratio": "How many times the cube magnifies the tumour's share of the brain",
    "labels": "The scheme that gives the mask's values their meaning",
    "trained_on": "Whether the model was trained on these very scans, which flatters its result",
    "validated_on": "Whether these very scans helped to choose the model's checkpoints, which flatters it a little",
    "model": "The identifier of the model that made the mask",
    "seconds": "From reading the scans to the finished mask",
    "rule": "The BraTS 2023 challenge whose rule defines a lesion",
    "group": "The case's value in the manifest's column by which the scores are grouped",
    "against": "The other set of predictions",
    "against_status": "How the case ended in the other predictions",
    "split": "Validation cases chose the checkpoints, so their scores run high. Test cases chose nothing",
    "fold": "The fold of cross-validation",
    "cases": "How many cases the row covers",
    "network": "net0 finds the tumour roughly, and main segments it once it is magnified",
    "epochs": "How many passes over the training cases really ran",
    "steps": "How many times the weights were updated",
    "minutes": "The time spent on training",
    "kept_epochs": "The epochs whose weights the model keeps as its checkpoints",
    "dice_before": "The starting model's mean Dice",
    "dice_after": "The fine-tuned model's mean Dice",
    "gain": "The mean of each case's Dice after fine-tuning minus that before",
    "gain_low": "The lower end of the gain's 95% bootstrap interval",
    "gain_high": "The upper end of the gain's 95% bootstrap interval",
    "trial": "The trial's number, in the order of starting",
}


def meaning_of(column: str, cells: Collection[str] = ()) -> str:
    """A sentence without its full stop. It is empty for a column that omtseg does not write, such as a user's."""
    if column == "region":
        return ". ".join(["What was scored", *(f"{name} is {_REGIONS[name]}" for name in _REGIONS if name in cells)])
    if column in _MEANINGS:
        return _MEANINGS[column]
    if column.startswith("before_") and (after := meaning_of(column.removeprefix("before_"))):
        return f"Before fine-tuning. {after}"
    for score, meaning in _SCORES.items():
        if column == f"against_{score}":
            return f"The {score} of the other predictions"
        if column == f"{score}_difference":
            return f"The {score} of these predictions minus that of the others"
        if column.startswith(f"{score}_"):
            return f"{meaning}. The region is {region_in_words(column.removeprefix(f'{score}_'))}"
    return ""


def region_in_words(region: str) -> str:
    return _REGIONS.get(region, region)
