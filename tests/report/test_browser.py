"""The page as a browser shows it."""

import shutil

import numpy as np
import pytest

from omtseg.config.schemes import GLIOMA
from omtseg.data.phantoms import make_phantom
from omtseg.report import figure_name, recording
from omtseg.report.figures import case_figure
from omtseg.report.page import MAX_FIGURES
from omtseg.storage.outputs import OutputFolder

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")


@pytest.fixture(scope="module")
def browser():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture(scope="module")
def figure():
    phantom = make_phantom(0)
    return case_figure(phantom.image[0], (3, 3, 3), GLIOMA, phantom.labels)


@pytest.fixture
def show(browser, tmp_path, figure):
    """Build a report and open it away from its folder. Any error, dialog or request for another file fails the test."""
    page = browser.new_page(offline=True)
    trouble = []
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("console", lambda message: trouble.append(message.text))
    page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: request.url.endswith("alone.html") or trouble.append(request.url))

    def build(command, pictured=(), note=None, **tables):
        folder = str(tmp_path / "out")
        with recording(folder, command, {"note": note}) as status:
            if note:
                status.notes.append(note)
                status.failures.append({"case": note, "message": note})
            for stem, rows in tables.items():
                if stem == "cases":
                    rows = [row | {key: row.get(key) for key in ("status", "review", "model")} for row in rows]
                OutputFolder(folder).write_csv(f"{stem}.csv", rows)
            for case in pictured:
                OutputFolder(folder).write(figure_name(case), figure)
        page.goto((tmp_path / "out/report.html").rename(tmp_path / "alone.html").as_uri())
        return page

    yield build
    page.close()
    assert trouble == []


def column(page, table, index):
    return page.locator(f"#{table} tbody tr:not([hidden]) td:nth-child({index})").all_text_contents()


def test_columns_sort_by_value_with_blanks_last(show):
    volumes = {"case10": 9.5, "case9": 100.25, "case2": "", "case1": -20.0}
    page = show("predict", cases=[{"case": case, "wt_ml": ml} for case, ml in volumes.items()])
    page.get_by_role("button", name="wt_ml").click()
    assert column(page, "cases", 1) == ["case1", "case10", "case9", "case2"]
    page.get_by_role("button", name="wt_ml").press("Enter")
    assert column(page, "cases", 1) == ["case9", "case10", "case1", "case2"]
    page.get_by_role("button", name="case").click()
    assert column(page, "cases", 1) == ["case1", "case2", "case9", "case10"]


def test_awkward_names_stay_text(show):
    names = ["<img src=x onerror=alert(1)>", '" onload="alert(1)', "=1+1", "{{ 7 * 7 }}", "脑 Müller &amp;", "007"]
    note = "</script><script>alert(1)</script>"
    rows = [{"case": name, "doubt": 1 - index / 10, note: note} for index, name in enumerate(names)]
    history = [{"trial": note, "network": note, "epoch": 1, "loss": 1}]
    page = show("predict", names, note, cases=rows, history=history)
    assert column(page, "cases", 1) == page.locator("#overlays figcaption strong").all_text_contents() == names
    assert page.locator("#notes p").text_content() == page.locator("#failures td").text_content() == note
    assert (page.locator("script").count(), page.locator("img").count()) == (1, len(names))


def test_a_thousand_cases_stay_usable(show, tmp_path):
    doubts = np.random.default_rng(0).random(1000)
    rows = [{"case": f"case-{index:04}", "review": bool(d > 0.9), "doubt": float(d)} for index, d in enumerate(doubts)]
    page = show("predict", [row["case"] for row in rows], cases=rows)
    assert (tmp_path / "alone.html").stat().st_size < 6e6
    most_doubtful = [f"case-{index:04}" for index in np.argsort(-doubts)]
    assert column(page, "cases", 1) == most_doubtful
    assert page.locator("#overlays figcaption strong").all_text_contents() == most_doubtful[:MAX_FIGURES]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.locator("#cases .flagged").count() == (doubts > 0.9).sum()

    page.get_by_role("searchbox").fill(most_doubtful[7].upper())
    assert column(page, "cases", 1) == [most_doubtful[7]]
    page.get_by_role("link", name=most_doubtful[7]).click()
    assert page.locator("figure:target strong").text_content() == most_doubtful[7]


def test_training_shows_curves_and_the_gain_of_fine_tuning(show):
    history = [
        {"fold": fold, "network": network, "epoch": epoch, "loss": 1 / epoch, "dice": "" if epoch % 2 else epoch / 10}
        for fold in (0, 1)
        for network in ("net0", "main")
        for epoch in range(1, 7)
    ]
    validation = [
        {"case": case, "split": "validation", "dice_WT": dice, "before_dice_WT": dice - 0.25}
        for case, dice in (("good", 0.9), ("poor", 0.5))
    ]
    page = show("train", ["good", "poor"], history=history, validation=validation)
    assert page.locator("#curves svg").count() == 4
    heights = page.eval_on_selector_all(
        "polyline", "lines => lines.map(line => [...line.points].map(point => point.y))"
    )
    assert [len(line) for line in heights] == [6, 6, 3, 3] * 2
    assert heights[0] == sorted(heights[0]), "a falling loss runs down the page"
    assert page.locator("#tiles strong").all_text_contents() == ["0.700"]
    assert column(page, "splits", 9) == ["0.250"]
    assert page.locator("#overlays figcaption strong").all_text_contents() == ["poor", "good"]
    assert "missed tumour" in page.locator("#overlays .legend").text_content()


def test_a_sweep_lists_the_best_trial_first(show):
    trials = [
        {"trial": index, "status": "finished", "dice": index / 20, "epochs": 2, "train.rate": 10.0 ** -(index % 6)}
        for index in range(12)
    ]
    trials[0] |= {"status": "failed", "dice": ""}
    history = [{"trial": row["trial"], "network": "main", "epoch": 1, "loss": 0.5} for row in trials]
    page = show("tune", trials=trials, history=history)
    assert column(page, "trials", 1) == [str(index) for index in range(11, -1, -1)]
    assert float(column(page, "trials", 5)[0]) == 1e-5
    legend = page.locator("#curves .legend li").all_text_contents()
    assert (legend[0], legend[-1]) == ("trial 11 (train.rate=1e-05)", "and 2 more in history.csv")
