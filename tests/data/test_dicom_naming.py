"""What series are taken for, by headers in the styles of four vendors. They are made up, and not from patients."""

import pytest

from omtseg.data.find.dicom.contrast import UNCLEAR, said_contrast, tell_contrast
from omtseg.data.find.dicom.headers import Acquisition, Person, describe
from omtseg.data.find.dicom.identity import reveals
from omtseg.data.find.dicom.weighting import UNKNOWN, weighting
from tests.data.dicom import dataset_of

_ = None
# Description, ScanningSequence, TR, TE, TI, further tags, and the sequence or a word of the reason to ignore it.
SIEMENS = [
    ("t2_tirm_tra_dark-fluid", "SE IR", 9000, 81, 2500, {}, "flair"),
    ("t2_space_da-fl_sag_p2_iso", "SE IR", 5000, 388, 1800, {}, "flair"),
    ("t1_mprage_sag_p2_iso", "GR IR", 2300, 2.32, 900, {}, "t1"),
    ("t1_mprage_sag_KM", "GR IR", 1900, 2.5, 900, {}, "t1ce"),
    ("t1_se_tra nativ", "SE", 550, 8.4, _, {"ContrastBolusAgent": "Gadovist"}, "t1"),
    ("t1_fl2d_tra ohne KM", "GR", 250, 2.46, _, {"FlipAngle": 70}, "t1"),
    ("t1_tirm_cor_dark-fluid", "SE IR", 2000, 9, 900, {}, "t1"),
    ("t2_tse_tra_512", "SE", 6000, 100, _, {}, "t2"),
    ("t2_spc_sag_p2_iso", "SE", 3200, 408, _, {}, "t2"),
    ("", "SE IR", 8500, 97, 2440, {"SequenceName": "*tir2d1_17"}, "flair"),
    ("AAHead_Scout_64ch", "GR", 3.15, 1.37, _, {}, "localiser"),
    ("Übersicht", "GR", 8.6, 4, _, {}, "localiser"),
    ("", "SE", 5400, 73, _, {"SequenceName": "*ep_b1000t"}, "diffusion"),
    ("resolve_4scan_trace_tra_ADC", "EP", 4000, 64, _, {"ImageType": "DERIVED PRIMARY DIFFUSION ADC"}, "diffusion"),
    ("ep2d_perf_p2", "EP", 1500, 30, _, {}, "perfusion"),
    ("t2_fl2d_tra_hemo", "GR", 800, 26, _, {}, "susceptibility"),
    ("Mag_Images", "GR", 27, 20, _, {}, "susceptibility"),
    ("t2_ci3d_tra_iso", "GR", 5.4, 2.4, _, {"FlipAngle": 62}, "steady-state"),
    ("t1_mprage_sag_SUB", "GR IR", 1900, 2.5, 900, {"ImageType": "DERIVED PRIMARY M SUB"}, "subtraction"),
    ("pd+t2_tse_tra", "SE", 3000, 11, _, {}, "proton density"),
    ("t1_vibe_dixon_tra_F", "GR", 6.7, 2.4, _, {"ImageType": "DERIVED PRIMARY DIXON FAT"}, "fat"),
    ("t2_tse_sag_HWS", "SE", 3500, 100, _, {}, "not of the head"),
]
GE = [
    ("Ax T2 FLAIR", "SE IR", 11000, 140, 2250, {}, "flair"),
    ("Sag CUBE FLAIR FS", "RM IR", 6000, 117, 1700, {}, "flair"),
    ("Ax T1 FLAIR", "SE IR", 2500, 24, 860, {}, "t1"),
    ("+C Ax T1 FLAIR", "SE IR", 2500, 24, 860, {}, "t1ce"),
    ("3D Ax BRAVO+C", "GR", 8.2, 3.2, 450, {}, "t1ce"),
    ("AX FSPGR 3D pre-gad", "GR", 7, 3, 0, {}, "t1"),
    ("AX T1 post-op", "SE", 450, 14, 0, {}, "t1"),
    ("TRUE AX T1 24cm post fossa", "SE", 450, 14, 0, {}, "t1"),
    ("Ax T2 head/neck", "SE", 4000, 99, 0, {}, "t2"),
    ("Ax T2 PROPELLER", "RM", 5500, 99, 0, {}, "t2"),
    ("AXIAL T1 C/ GADOLÍNIO", "SE", 600, 12, _, {}, "t1ce"),
    ("横断位T1增强", "SE", 500, 10, _, {}, "t1ce"),
    ("", "SE", 583, 8, _, {"ContrastBolusAgent": "YES   MAG"}, "t1ce"),
    ("3-Plane Loc SSFSE", "SE", 800, 80, _, {}, "localiser"),
    ("ASSET cal", "GR", 150, 2.1, _, {}, "calibration"),
    ("Ax DWI b1000", "EP SE", 8000, 80, _, {}, "diffusion"),
    ("Ax SWAN", "GR", 40, 24, _, {}, "susceptibility"),
    ("Ax T2* GRE", "GR", 600, 15, _, {}, "susceptibility"),
    ("3D TOF COW", "GR", 23, 3.4, _, {}, "angiography"),
    ("Screen Save", "RM", 0, 0, _, {"ImageType": "DERIVED SECONDARY SCREEN_SAVE"}, "screen capture"),
]
PHILIPS = [
    ("FLAIR_longTR", "IR", 11000, 125, 2800, {}, "flair"),
    ("3D_Brain_VIEW_FLAIR", "IR", 4800, 300, _, {}, "flair"),
    ("", "IR", 11000, 125, _, {}, "flair"),
    ("sT1W_3D_TFE", "GR", 8.1, 3.7, _, {}, "t1"),
    ("3D T1 TFE après injection", "GR", 8.1, 3.7, _, {}, "t1ce"),
    ("T1W_SE sans gado", "SE", 600, 10, _, {}, "t1"),
    ("T1 assiale con mdc", "SE", 600, 15, _, {}, "t1ce"),
    ("T2W_TSE", "SE", 3000, 80, _, {}, "t2"),
    ("", "", _, _, _, {"AcquisitionContrast": "FLUID_ATTENUATED"}, "flair"),
    ("SmartBrain", "GR", 3.2, 1.5, _, {}, "localiser"),
    ("dADC", "SE", 3800, 90, _, {}, "diffusion"),
    ("", "SE", 3800, 90, _, {"DiffusionBValue": 1000.0}, "diffusion"),
    ("T2W_FFE", "GR", 700, 16, _, {}, "susceptibility"),
    ("STIR_longTE", "IR", 4000, 60, 180, {}, "inversion recovery"),
    ("T1W", "GR", 8, 3.7, _, {"ImageType": "ORIGINAL PRIMARY PHASE_MAP P FFE"}, "phase"),
]
CANON = [
    ("AX FLAIR", "SE IR", 10000, 105, 2600, {}, "flair"),
    ("頭部 水平断", "SE IR", 8000, 120, 2200, {}, "flair"),
    ("T1WI 造影", "SE", 540, 15, _, {}, "t1ce"),
    ("T1WI 造影前", "SE", 540, 15, _, {}, "t1"),
    ("Т1 аксиальные с контрастом", "SE", 540, 15, _, {}, "t1ce"),
    ("Т1 без контраста", "SE", _, _, _, {}, "t1"),
    ("3D FFE MPRAGE CE", "GR IR", 6.2, 2.7, 900, {}, "t1ce"),
    ("Cráneo T2 axial", "SE", 4500, 90, _, {}, "t2"),
    ("T1 sin contraste", "SE", 480, 10, _, {}, "t1"),
    ("AX T1", "SE", 4500, 90, _, {}, "t2"),  # mistyped
    ("", "", _, _, _, {"ProtocolName": "T2 AX"}, "t2"),
    ("", "", _, _, _, {}, UNKNOWN),
    ("LOCATOR 3AXIS", "GR", 50, 5, _, {}, "localiser"),
    ("isoDWI", "EP SE", 4800, 90, _, {}, "diffusion"),
    ("SG T2", "SE", 3000, 110, _, {"BodyPartExamined": "LSPINE"}, "not of the head"),
    ("Head 5.0", "", _, _, _, {"Modality": "CT"}, "not MR"),
]


@pytest.mark.parametrize("header", [*SIEMENS, *GE, *PHILIPS, *CANON], ids=lambda header: ascii(header[0]))
def test_a_series_is_named_from_its_header(header):
    description, techniques, repetition, echo, inversion, further, expected = header
    tags = {"SeriesDescription": description, "ScanningSequence": techniques.split(), **further}
    tags["ImageType"] = tags.get("ImageType", "ORIGINAL PRIMARY").split()
    acquisition = describe(
        dataset_of(RepetitionTime=repetition, EchoTime=echo, InversionTime=inversion, **tags)
    ).acquisition
    (verdict,) = tell_contrast([acquisition], [weighting(acquisition)])
    if expected in ("flair", "t1", "t1ce", "t2", UNKNOWN):
        assert verdict.sequence == expected
    else:
        assert verdict.sequence is None and expected in verdict.reason


@pytest.mark.parametrize(
    ("expected", "descriptions"),
    [
        (False, "AX T1 -C, T1 C-, T1 non-enhanced, T1 before contrast, T1 no IV contrast, T1 prä KM, T1W wo contrast"),
        (False, "T1 sans produit de contraste, T1 kontrastsız, T1 KONTRASTSIZ, T1 uden kontrast, T1 pre-Dotarem"),
        (False, "T1 PRE, T1 w/o, T1 PreC, T1 voor contrast, T1 antes del contraste, T1 pre contrast post-op"),
        (True, "T1 POST W/O FAT SAT, T1 +C wo FS, T1 Gd pre-biopsy, T1 no FS Gd, T1 CM, T1 POSTC, T1-C, T1 kontrastlı"),
        (None, "T1 +C pre Stealth, T1 wo FS, T1 W WO CONTRAST, T1 24 cm, T1 pre-treatment, T1 w/wo contrast"),
    ],
)
def test_a_denial_of_contrast_is_not_taken_for_contrast_nor_the_reverse(expected, descriptions):
    said = {text: said_contrast(Acquisition(description=text)) for text in descriptions.split(", ")}
    assert said == dict.fromkeys(said, expected)


@pytest.mark.parametrize(
    ("study", "expected"),
    [  # in the order of time; * marks the agent's tag
        ("T2, T1, T1*", "t1 t1ce"),
        ("T2*, T1*, T1 post*", "t1 t1ce"),
        ("T1 pre*, T2*, T1 cor*", "t1 t1ce"),
        ("T1 sag, T1 post, T1 cor", "t1 t1ce t1ce"),
        ("T1 sag, T2*, T1 ax", "t1 t1ce"),
        ("T1 sag, DSC, T1 ax", "t1 t1ce"),
        ("T1, T2, T1", "t1 t1ce"),
        ("T2*, T1*, T1*", "t1 t1ce"),
        ("T2, T1", "t1"),
        ("T2*, T1*", "t1ce"),
        ("T1 brain w/wo, T1 brain w/wo*", "t1 t1ce"),
        ("T2, T1, T1", "? ?"),  # perhaps repeated because the patient moved
        ("T1 sag, T2, T1 ax", "? ?"),
        ("T1 sag*, T2*, T1 ax*", "? ?"),
        ("T1 pre, T1 cor", "t1 ?"),
    ],
)
@pytest.mark.parametrize("has_times", [True, False])
def test_contrast_is_told_from_the_whole_study(study, expected, has_times):
    acquisitions = [
        Acquisition(
            description=text.rstrip("*"),
            has_agent=text.endswith("*"),
            start_s=300.0 * at if has_times else None,
            number=50 - at if has_times else at,
        )
        for at, text in enumerate(study.split(", "), 1)
    ]
    verdicts = tell_contrast(acquisitions, list(map(weighting, acquisitions)))
    told = [verdict.sequence for verdict in verdicts if verdict.sequence not in ("t2", None)]
    assert " ".join(told).replace(UNCLEAR, "?") == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *((text, True) for text in ("MULLER", "müllerj7", "JO_17", "jo17", "X-220763-1234", "1963-07-22", "07221963")),
        *((text, True) for text in ("a77120", "T1 for A-77120", "MUELLER07")),
        *((text, False) for text in ("P0417", "AX T1 POST", "projection", "20240131")),
    ],
)
def test_a_text_is_withheld_if_it_holds_a_name_a_birth_date_or_an_accession_number(text, expected):
    assert reveals(text, Person(name="Müller^Jo", birth_date="19630722", accession="A77120")) == expected


def test_a_name_is_shown_only_where_it_is_a_declared_pseudonym():
    assert not reveals("TCGA-06-0137", Person("TCGA-06-0137", "TCGA-06-0137", is_pseudonym=True))
    assert reveals("smith1", Person("smith1", "smith1"))
    assert reveals("Smith", Person("Smith", "Smith", is_pseudonym=True))
