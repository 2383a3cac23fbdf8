"""Public data sets, as their files are published."""

import pytest

from omtseg.config.schemes import SCHEMES
from omtseg.data.find.discovery import find_cases
from omtseg.data.find.masks import find_masks
from omtseg.data.find.releases import implied_scheme
from tests.data.test_discovery import touch

UCSF = "UCSF-PDGM-v3/UCSF-PDGM-0433_FU007d_nifti/UCSF-PDGM-0433_FU007d"
UPENN = "UPENN-GBM-00001_11"
TCGA = "Pre-operative_TCGA_GBM_NIfTI_and_Segmentations/TCGA-02-0006/TCGA-02-0006_1996.08.23"
VISIT = "Imaging/Patient-001/week-000-1"
FETS = "AAAC_0/2008.03.30/AAAC_0_2008.03.30"

UPENN_SCANS = f"NIfTI-files/images_structural/{UPENN}/{UPENN}_{{FLAIR,T1,T1GD,T2}}.nii.gz"
UPENN_AUTOMATIC = f"NIfTI-files/automated_segm/{UPENN}_automated_approx_segm.nii.gz"
UPENN_EXTRAS = [
    f"NIfTI-files/images_structural_unstripped/{UPENN}/{UPENN}_{{FLAIR,T1,T1GD,T2}}_unstripped.nii.gz",
    f"NIfTI-files/images_DTI/{UPENN}/{UPENN}_DTI_{{AD,FA,RD,TR}}.nii.gz",
    f"NIfTI-files/images_DSC/{UPENN}/{UPENN}_DSC{{,_ap-rCBV,_PH,_PSR}}.nii.gz",
]


@pytest.mark.parametrize(
    "scans, label, extras, expected, automatic",
    [
        (
            f"{UCSF}_{{FLAIR,T1,T1c,T2}}_bias.nii.gz",
            f"{UCSF}_tumor_segmentation.nii.gz",
            [
                f"{UCSF}_{{FLAIR,T1,T1c,T2,ADC,ASL,DWI,DWI_bias,SWI,SWI_bias}}.nii.gz",
                f"{UCSF}_DTI_eddy_{{FA,L1,L2,L3,MD,noreg}}.nii.gz",
                f"{UCSF}_brain_{{segmentation,parenchyma_segmentation}}.nii.gz",
            ],
            ("UCSF-PDGM-0433_FU007d", "UCSF-PDGM-0433", "brats2021"),
            False,
        ),
        (
            UPENN_SCANS,
            f"NIfTI-files/images_segm/{UPENN}_segm.nii.gz",
            [*UPENN_EXTRAS, UPENN_AUTOMATIC],
            (UPENN, "UPENN-GBM-00001", "brats2021"),
            False,
        ),
        (UPENN_SCANS, UPENN_AUTOMATIC, UPENN_EXTRAS, (UPENN, "UPENN-GBM-00001", "brats2021"), True),
        (
            f"{TCGA}_{{flair,t1,t1Gd,t2}}.nii.gz",
            f"{TCGA}_GlistrBoost_ManuallyCorrected.nii.gz",
            [f"{TCGA}_GlistrBoost.nii.gz"],
            ("TCGA-02-0006_1996.08.23", "TCGA-02-0006", "brats2021"),
            False,
        ),
        (
            f"{TCGA}_{{flair,t1,t1Gd,t2}}.nii.gz",
            f"{TCGA}_GlistrBoost.nii.gz",
            [],
            ("TCGA-02-0006_1996.08.23", "TCGA-02-0006", "brats2021"),
            True,
        ),
        (
            f"{VISIT}/DeepBraTumIA-segmentation/atlas/skull_strip/{{flair,t1,ct1,t2}}_skull_strip.nii.gz",
            f"{VISIT}/DeepBraTumIA-segmentation/atlas/segmentation/seg_mask.nii.gz",
            [
                f"{VISIT}/{{FLAIR,T1,CT1,T2}}.nii.gz",
                f"{VISIT}/DeepBraTumIA-segmentation/atlas/skull_strip/brain_mask.nii.gz",
                f"{VISIT}/DeepBraTumIA-segmentation/native/segmentation/{{flair,t1,ct1,t2}}_seg_mask.nii.gz",
                f"{VISIT}/HD-GLIO-AUTO-segmentation/native/segmentation_{{FLAIR,T1,CT1,T2}}_origspace.nii.gz",
                f"{VISIT}/HD-GLIO-AUTO-segmentation/registered/{{FLAIR,T1,CT1,T2}}_r2s_bet_reg.nii.gz",
                f"{VISIT}/HD-GLIO-AUTO-segmentation/registered/segmentation.nii.gz",
            ],
            ("Patient-001_week-000-1", "Patient-001", "lumiere"),
            True,
        ),
        (
            "p1/{FL,T1,T1CE,T2}_to_SRI_brain.nii.gz",
            "p1/brainTumorMask_SRI.nii.gz",
            [
                *(f"p1/{{FL,T1,T1CE,T2}}_{step}.nii.gz" for step in ("raw", "rai", "rai_n4", "to_SRI")),
                "p1/{brainMask_SRI,dmOut_tumor/tumors,dmOut_skull/predictions/Segm}.nii.gz",
            ],
            ("p1", "p1", None),
            True,
        ),
        (
            f"{FETS}_brain_{{t2f,t1n,t1c,t2w}}.nii.gz",
            f"{FETS}_final_seg.nii.gz",
            ["AAAC_0/2008.03.30/SegmentationsForQC/AAAC_0_{deepmedic,nnunet}_seg.nii.gz"],
            ("AAAC_0_2008.03.30_brain", "AAAC_0", None),
            False,
        ),
        (
            "BraTS-GoAT-00063/BraTS-GoAT-00063-{t2f,t1n,t1c,t2w}.nii.gz",
            "BraTS-GoAT-00063/BraTS-GoAT-00063-seg.nii.gz",
            [],
            ("BraTS-GoAT-00063", "BRATS-GOAT-00063", "brats2023"),
            False,
        ),
    ],
)
@pytest.mark.parametrize("wrapper", ["", "downloads/nifti"])
def test_releases_as_published(tmp_path, wrapper, scans, label, extras, expected, automatic):
    *scan_paths, label_path = touch(tmp_path / wrapper, scans, label)
    touch(tmp_path / wrapper, *extras)
    found = find_cases(str(tmp_path))
    (files,) = found.cases
    assert (files.name, files.patient, files.scheme and files.scheme.name) == expected
    assert ([*files.scan_paths], files.label, files.label_problem) == (scan_paths, label_path, None)
    assert found.problems == [] and ["automatic" in note for note in found.notes] == [True] * automatic
    assert {name: mask.path for name, mask in find_masks(str(tmp_path)).items()} == {files.name: label_path}


@pytest.mark.parametrize(
    "folder, scheme",
    [
        ("/home/brats2024_project/data", None),
        ("/BraTS2023/children", None),
        ("/brats2024_speed/data", None),
        ("/BraTS2025/ASNR-MICCAI-BraTS2023-PED-Challenge-TrainingData/brats2024_copy", "brats2023"),
        ("/BraTS2023/BraTS-PEDs2024_Training", "brats2024-ped"),
        ("/BraTS2024-PED-Challenge-TrainingData", "brats2024-ped"),
    ],
)
def test_only_the_paediatric_releases_own_folder_gives_its_year(folder, scheme):
    case = "BraTS-PED-00002-000"
    assert implied_scheme(case, f"{folder}/{case}/{case}-seg.nii.gz") == SCHEMES.get(scheme)


def test_other_peoples_labels_for_a_releases_ids_imply_no_scheme():
    """The whole-tumour masks that circulate for TCGA would otherwise be read as necrosis."""
    assert implied_scheme("TCGA-CS-4943", "/data/TCGA-CS-4943/seg.nii.gz") is None
