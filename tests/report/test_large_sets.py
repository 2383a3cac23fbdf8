import io
import re

import numpy as np
import pytest
from PIL import Image
from scipy import stats

from omtseg.infer import case_table
from omtseg.infer.case_table import CaseTable, Source, read_rows
from omtseg.metrics import statistics
from omtseg.report import cases, recording
from omtseg.report.picture_file import Picture, View, as_text, encode
from tests.report.stored_results import save


@pytest.mark.parametrize("outliers", [1, 4, 300])
def test_a_large_samples_interval_is_that_of_the_exact_bootstrap(outliers):
    size = 50_000
    summary = statistics.summarise([374.0] * outliers + [0.0] * (size - outliers))
    counts = np.array([summary.low, summary.high]) * size / 374
    assert counts == pytest.approx(stats.binom.ppf([0.025, 0.975], size, outliers / size), abs=1.01)
    assert summary.low >= 0


def test_binned_resamples_agree_with_single_draws(monkeypatch):
    distances_mm = np.append(np.random.default_rng(1).lognormal(size=1000), [374, 374])
    drawn = statistics.summarise(distances_mm)
    monkeypatch.setattr(statistics, "MAX_DRAWN_SINGLY", 10)
    binned = statistics.summarise(distances_mm)
    assert binned != drawn
    assert (binned.low, binned.high) == pytest.approx((drawn.low, drawn.high), abs=0.03 * (drawn.high - drawn.low))


def test_a_long_table_shows_the_cases_that_matter_and_counts_them_all(tmp_path, monkeypatch):
    monkeypatch.setattr(cases, "MAX_CASES", 4)
    rows = [{"case": f"c{number}", "status": "ok", "doubt": number / 10} for number in range(9)]
    rows[0]["review"], rows[1]["status"] = True, "failed"
    with recording(str(tmp_path), "predict") as status:
        status.failures += [{"case": f"f{number}", "message": "unreadable"} for number in range(5)]
        table = CaseTable(str(tmp_path))
        for row in rows:
            table.add(row, Source())
        table.save()
    page = (tmp_path / "report.html").read_text()
    assert re.findall(r"<td><span>(c\d)", page) == ["c1", "c0", "c8", "c7"]
    assert all(text in page for text in ("4 of 9 cases. All are in cases.csv", "8 of 9", "4 of 6 failures"))
    assert page.count("unreadable") == 4


def test_saving_as_cases_finish_writes_a_few_rows_for_each(tmp_path, monkeypatch):
    monkeypatch.setattr(case_table, "SAVE_SECONDS", -1)
    monkeypatch.setattr(case_table, "_SMALL_TABLE_ROWS", 0)
    written, write = [], case_table.write_csv
    monkeypatch.setattr(case_table, "write_csv", lambda *given: written.append(len(given[1])) or write(*given))
    table = CaseTable(str(tmp_path))
    for number in range(500):
        table.add({"case": f"c{number}", "status": "ok"}, Source())
        table.save_if_due()
    assert sum(written) <= 3 * 500
    assert len(read_rows(str(tmp_path))) >= 500 * 2 / 3


@pytest.mark.parametrize(("room_bytes", "shown", "with_slices"), [(10**7, 9, 9), (4 * 10**5, 9, 1), (2 * 10**5, 3, 1)])
def test_the_most_doubtful_cases_get_the_room_for_pictures_and_slices(
    tmp_path, monkeypatch, room_bytes, shown, with_slices
):
    monkeypatch.setattr("omtseg.report.page.MAX_PICTURE_BYTES", room_bytes)
    monkeypatch.setattr("omtseg.report.gallery.SLICES_BYTES", 10**5)
    figure = encode(sheet(), Picture(views=[view(30_000)], slices=[view(9_000)] * 10))
    rows = [{"case": f"c{number}", "doubt": number / 10} for number in range(9)]
    page = save(tmp_path, "predict", {"cases": rows}, pictures={row["case"]: figure for row in rows}).read_text()
    figures = page.split('<figure class="case"')[1:]
    assert [re.search(r"<strong>c(\d)", html)[1] for html in figures] == list("876543210"[:shown])
    assert ['type="range"' in html for html in figures] == [True] * with_slices + [False] * (shown - with_slices)
    assert sum(len(html.partition("</figure>")[0]) for html in figures) < room_bytes
    assert (f"{shown} of 9 pictures" in page) == (shown < 9)


def test_a_picture_from_an_earlier_release_is_shown_with_the_tasks_legend(tmp_path):
    page = save(tmp_path, "predict", {"cases": [{"case": "a"}]}, pictures={"a": sheet()}).read_text()
    assert as_text(sheet()) in page
    assert "</i>non-enhancing core" in page


def sheet():
    encoded = io.BytesIO()
    Image.new("RGB", (672, 224)).save(encoded, "JPEG")
    return encoded.getvalue()


def view(size_bytes):
    return View(size_px=(1, 1), scans="A" * size_bytes)
