import json

import pytest

from omtseg.config.schemes import build_task
from omtseg.data.labels import volume_column
from omtseg.infer.case_table import COLUMNS, CaseTable, Source, read_rows
from omtseg.report import recording
from omtseg.storage.tables import write_csv


def add(folder, case, status="ok", **cells):
    table = CaseTable(str(folder))
    table.add({"case": case, "status": status, **cells}, Source(mask_digest=json.dumps(cells)))
    table.save()
    return read_rows(str(folder))


def volumes(rows):
    return [column for column in rows[0] if column.endswith("_ml") and column != "removed_ml"]


def test_the_columns_of_brats_are_as_documented(tmp_path):
    assert tuple(add(tmp_path, "a", "failed")[0]) == COLUMNS
    assert tuple(add(tmp_path, "b", wt_ml=3, tc_ml=0, et_ml=0)[0]) == COLUMNS


def test_a_binary_model_has_one_volume_even_after_a_failure(tmp_path):
    add(tmp_path, "a", "failed")
    assert volumes(add(tmp_path, "b", wt_ml=3, et_removed_ml=0.0)) == ["wt_ml"]


def test_regions_come_and_go_with_their_rows_and_a_users_column_stays(tmp_path):
    rows = add(tmp_path, "a", wt_ml=3, tc_ml=2, et_ml=1, rc_ml=4)
    assert volumes(rows) == ["wt_ml", "tc_ml", "et_ml", "rc_ml", "et_removed_ml"]
    write_csv(str(tmp_path / "cases.csv"), [rows[0] | {"manual_ml": 5}])
    rows = add(tmp_path, "a", gtv_ml=7)
    assert {column: rows[0][column] for column in volumes(rows)} == {"gtv_ml": "7", "manual_ml": "5"}


@pytest.mark.parametrize("region", ["et_removed", "Größe, <i>"])
def test_any_region_has_its_column_and_its_tile(tmp_path, region):
    with recording(str(tmp_path), "predict") as status:
        status.task = build_task("own", {region: 1})
        rows = add(tmp_path, "a", **{volume_column(region): 12.5, "et_removed_ml": 0})
    assert [rows[0][column] for column in volumes(rows)] == ["12.5"]
    page = (tmp_path / "report.html").read_text()
    assert "12.5 mL" in page and f"Median {region[:5]}" in page and "<i><" not in page
