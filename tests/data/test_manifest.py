import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omtseg.data.case import read_case
from omtseg.data.find.discovery import find_cases
from omtseg.data.find.manifest import MAX_CASES, MAX_LINE_CHARACTERS, MAX_LINES
from omtseg.data.find.masks import find_masks
from omtseg.errors import InputError
from tests.data.cases import assert_is_phantom, only_files, read_only, write_case

HEADER = "case,flair,t1,t1ce,t2,label,patient,split"
ROW = "007,s/a.nii,s/b.nii,s/c.nii,s/d.nii,s/é.nii,P1,val"
PLAIN = f"{HEADER}\n{ROW}\n"


def manifest(folder, text):
    (folder / "cases.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return str(folder / "cases.csv")


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        "sep=;\n" + PLAIN.replace(",", ";"),
        PLAIN.replace(",", "\t"),
        PLAIN.replace(",", " , ").replace("/", "\\"),
        f'Our study, 2026,,\n,,,\n{HEADER},,\n\n"{ROW.replace(",", chr(34) + "," + chr(34))}",,\n,,,\n# done\n',
        f'Case ID,FLAIR path,T1w,T1-Gd,T2_file,Segmentation,Patient_ID,Split,Notes\n{ROW},"a, b\nc"\n',
    ],
)
def test_manifests_as_spreadsheets_save_them(tmp_path, text):
    files = only_files(manifest(tmp_path, text))
    assert (files.name, files.patient, files.patient_source, files.split) == ("007", "p1", "manifest", "validation")
    assert [*files.scan_paths, files.label] == [f"{tmp_path}/s/{letter}.nii" for letter in "abcdé"]
    assert find_masks(str(tmp_path / "cases.csv"))["007"].path == files.label


def test_a_patient_stays_one_however_a_spreadsheet_spells_the_number(tmp_path):
    rows = [f"c{at},a,b,c,d,,{patient}" for at, patient in enumerate(["170", "0170", "170.0", "1.7E+02", "17"])]
    found = find_cases(manifest(tmp_path, "\n".join([HEADER, *rows])))
    assert [files.patient for files in found.cases] == ["170"] * 4 + ["17"]


def test_separators_of_thousands_and_failed_formulas_make_no_patient(tmp_path):
    rows = [f'c{at},a,b,c,d,e,"{patient}"' for at, patient in enumerate(["1007", "1,007", "1\u202f007", "#REF!"])]
    *named, failed = find_cases(manifest(tmp_path, "\n".join([HEADER, *rows]))).cases
    assert {files.patient for files in named} == {"1007"} and "patient is empty" in failed.label_problem


def test_a_manifest_needs_only_its_files(tmp_path):
    paths = write_case(tmp_path)
    case = read_only(manifest(tmp_path, ",".join(paths) + "\n" + ",".join(paths.values())))
    assert case.name == "BraTS2021_00001"
    assert_is_phantom(case)


@pytest.mark.parametrize(
    "row, message",
    [
        ("x,a,,c,d", "no t1 file"),
        ("x y", "no flair"),
        ("x,a,b,c,d,,,holdout", "'holdout' is not a split"),
        ("x,a,b,c,d,e,Doe, J,test", "more cells"),
        ("x,C:\\scans\\a.nii,b,c,d", "relative to the manifest"),
        ("x,a,b,c,d\nx,e,f,g,h", "more than once"),
    ],
)
def test_a_bad_row_is_named_by_line_and_spares_the_others(tmp_path, row, message):
    found = find_cases(manifest(tmp_path, PLAIN + row))
    assert [files.name for files in found.cases] == ["007"]
    assert "cases.csv, line 3" in found.problems[0].message and message in found.problems[0].message


@pytest.mark.parametrize(
    "text, message",
    [
        (PLAIN.encode("utf-16"), "CSV UTF-8"),
        (ROW, "no header"),
        (HEADER, "no cases"),
        (PLAIN.replace("t1ce", "T1w"), "two columns"),
        (PLAIN.replace("P1", '"P1') + ROW, "quote"),
        pytest.param(PLAIN + '"\n",a,' * 20_000, "quote", id="endless row"),
    ],
)
def test_an_unusable_manifest_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        find_cases(manifest(tmp_path, text))


def test_an_empty_patient_cell_stops_training_but_not_prediction(tmp_path):
    paths = ",".join(write_case(tmp_path).values())
    path = manifest(tmp_path, f"{HEADER}\nfirst,{paths},7\nsecond,{paths},\n")
    first, second = find_cases(path).cases
    assert_is_phantom(read_case(first, with_labels=True))
    assert read_case(second).name == "second"
    with pytest.raises(InputError, match="line 3: the patient is empty"):
        read_case(second, with_labels=True)


def test_without_a_patient_column_names_and_folders_tell(tmp_path):
    rows = ["a,smith/baseline/1.nii", "b,smith/week4/1.nii", "p2_pre,2.nii", "p2_post,3.nii"]
    found = find_cases(manifest(tmp_path, "\n".join(["case,flair", *rows])), modalities=["flair"])
    assert [files.patient for files in found.cases] == ["smith", "smith", "p2", "p2"]


def test_empty_rows_take_no_memory(tmp_path):
    path = manifest(tmp_path, PLAIN + "\n" * 100_000 + ",,,,\n" * 10_000)
    tracemalloc.start()
    found = find_cases(path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(found.cases) == 1 and peak_bytes < 1_000_000


@pytest.mark.parametrize(
    "piece, count, message",
    [("\n", MAX_LINES, "lines"), ("x,a\n", MAX_CASES, "cases"), (",", MAX_LINE_CHARACTERS + 1, "characters")],
)
def test_limits(tmp_path, piece, count, message):
    with pytest.raises(InputError, match=rf"[\d,]+ {message}"):
        find_cases(manifest(tmp_path, PLAIN + piece * count))


PIECES = st.sampled_from([HEADER, ROW, *',;\t"\n\r\0/\\ ', "\n", "..", "image", "scheme", "msd", "s3://", "~/", "NA"])


@settings(derandomize=True, max_examples=400, deadline=None)
@given(
    st.sampled_from(["", HEADER + "\n", "image,label,scheme\n"]), st.lists(PIECES | st.text(max_size=3), max_size=25)
)
def test_any_text_gives_cases_or_a_message(tmp_path_factory, header, pieces):
    path = manifest(tmp_path_factory.getbasetemp(), header + "".join(pieces))
    try:
        found = find_cases(path, channels="flair,t1,t1ce,t2")
    except InputError as error:
        assert path in str(error)
        return
    names = [files.name for files in found.cases] + [problem.case for problem in found.problems]
    assert len(set(names)) == len(names) and all(name and "/" not in name and name[0] != "." for name in names)
    assert all(file.startswith(("/", "s3://")) for files in found.cases for file in files.scan_paths)
