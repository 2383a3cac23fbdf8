"""The pages as a browser shows them. One browser and one tab serve every test."""

import functools
import shutil

import pytest

from tests.report import stored_results
from tests.report.stored_results import CASES, REASON, picture, save

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")
DESKTOP_PX, PHONE_PX, SHEET_PX = 1440, 390, 718  # the last is an upright A4 sheet within its margins
KINDS = ("predict", "measure", "evaluate", "train", "tune")


@pytest.fixture(scope="module")
def tab():
    """With a list of its errors, dialogs and requests for other files."""
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])
        page, trouble = browser.new_page(offline=True), []
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("console", lambda message: trouble.append(message.text))
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url.endswith("report.html") or trouble.append(request.url))
        yield page, trouble


@pytest.fixture(scope="module")
def page_of(tmp_path_factory):
    return functools.cache(lambda kind: getattr(stored_results, kind)(tmp_path_factory.mktemp(kind)))


@pytest.fixture
def show(tab, page_of):
    """Open a kind of page, or a page's path."""
    page, trouble = tab

    def opened(which, width_px=DESKTOP_PX):
        page.emulate_media(media="screen")
        page.set_viewport_size({"width": width_px, "height": 800})
        page.goto((page_of(which) if which in KINDS else which).as_uri())
        return page

    trouble.clear()
    yield opened
    assert trouble == []


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def column(page, table, name):
    index = texts(page, f"#{table} .sortable th").index(name) + 1
    return texts(page, f"#{table} .sortable tbody tr:not([hidden]) td:nth-child({index})")


def settings(page):
    return dict(zip(texts(page, "#settings th"), texts(page, "#settings td"), strict=True))


def points(page, selector):
    return page.eval_on_selector_all(selector, "lines => lines.map(line => [...line.points].map(p => [p.x, p.y]))")


def is_uncovered(locator):
    """Whether nothing lies over the start of the element."""
    return locator.evaluate("""element => {
        const box = element.getBoundingClientRect();
        return element.contains(document.elementFromPoint(box.left + 5, box.top + box.height / 2));
    }""")


@pytest.mark.parametrize("kind", KINDS)
def test_each_page_fits_a_desktop_a_phone_and_a_sheet(show, kind):
    page = show(kind)
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.evaluate("[...document.links].every(link => document.querySelector(link.hash))")
    outside = """selector => [...document.querySelectorAll(selector)].filter(element => {
        const box = element.getBoundingClientRect();
        return box.left < 0 || box.right > document.documentElement.clientWidth + 1;
    }).map(element => element.outerHTML.slice(0, 80))"""
    for width_px, least_panel_px in ((DESKTOP_PX, 300), (PHONE_PX, 160)):
        page.set_viewport_size({"width": width_px, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width_px
        assert page.evaluate(outside, "figure, svg text, .scroll, .plane-view img, #tiles div") == []
        widths_px = page.eval_on_selector_all(
            ".plane-view .plane:not([hidden]) .letters span", "panels => panels.map(panel => panel.offsetWidth)"
        )
        assert (min(widths_px) >= least_panel_px) if widths_px else kind == "tune"

    headings = set(texts(page, ".sortable th"))
    page.set_viewport_size({"width": SHEET_PX, "height": 800})
    page.emulate_media(media="print")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert set(texts(page, "thead th:visible")) == headings
    assert page.evaluate(outside, "th, td") == []


@pytest.mark.parametrize("kind", KINDS)
def test_every_column_is_explained(show, kind):
    page = show(kind)
    tables = page.eval_on_selector_all(".sortable", "tables => tables.map(table => table.closest('section').id)")
    assert tables
    for table in tables:
        assert texts(page, f"#{table} dt") == texts(page, f"#{table} .sortable th")


def test_on_a_phone_a_flag_is_read_without_scrolling_and_its_link_shows_whose_picture_it_is(show):
    page = show("predict", PHONE_PX)
    assert texts(page, "#cases tbody tr:nth-child(2) td")[:2] == [CASES[5], REASON]
    reason = page.locator("#cases tbody tr:nth-child(2) td").nth(1).bounding_box()
    assert reason["x"] + reason["width"] < PHONE_PX

    page.evaluate("cases.scrollIntoView(); cases.querySelector('.scroll').scrollTo(300, 100)")
    assert is_uncovered(page.locator("#cases th").first)

    assert texts(page, ".case strong") == [CASES[5], CASES[13], CASES[12]], "a failed case shows no earlier picture"
    page.locator("#cases").get_by_role("link", name=CASES[13]).click()
    assert texts(page, "figure:target strong") == [CASES[13]]
    assert is_uncovered(page.locator("figure:target strong"))


@pytest.mark.parametrize("width_px", [DESKTOP_PX, PHONE_PX])
def test_a_reader_turns_the_slices_and_switches_the_overlay_off(show, width_px):
    page = show("predict", width_px)
    case = page.locator(".case").first
    view = case.locator(".view").first
    assert texts(view, "p:visible") == ["axial, slice 5 of 10: lesion 1"]
    assert texts(view, ".letters span:visible") == ["FLAIR", "T1CE"]
    view.get_by_role("slider").fill("2")
    assert texts(view, "p:visible") == ["axial, slice 3 of 10: lesion 2"]

    before_px = view.locator("img:visible").bounding_box()["width"]
    view.locator(".panels:visible").click()
    assert view.locator("img:visible").bounding_box()["width"] > 1.8 * before_px
    page.keyboard.press("ArrowLeft")
    assert texts(view, "p:visible") == ["axial, slice 2 of 10: lesion 2"]
    view.dispatch_event("wheel", {"deltaY": -100})
    assert texts(view, "p:visible") == ["axial, slice 3 of 10: lesion 2"]

    assert view.locator(".overlay:visible").count() == 1
    case.get_by_label("Overlay").uncheck()
    assert case.locator(".overlay:visible").count() == 0
    assert texts(case.locator(".registration-view").first, ".letters span") == ["T1CE", "FLAIR", "T1", "T2"]


def test_columns_sort_by_their_exact_values_with_blanks_last(show, tmp_path):
    volumes = {"case10": 9.5004, "case9": 100.25, "case2": "", "case1": -20.0, "case3": 9.5001, "case11": 9.5002}
    page = show(save(tmp_path, "predict", {"cases": [{"case": case, "wt_ml": ml} for case, ml in volumes.items()]}))
    page.get_by_role("button", name="wt_ml").click()
    assert column(page, "cases", "case") == ["case1", "case3", "case11", "case10", "case9", "case2"]
    assert column(page, "cases", "wt_ml")[1:4] == ["9.50"] * 3
    page.get_by_role("button", name="wt_ml").press("Enter")
    assert column(page, "cases", "case") == ["case9", "case10", "case11", "case3", "case1", "case2"]
    page.get_by_role("button", name="case").click()
    assert column(page, "cases", "case") == ["case1", "case2", "case3", "case9", "case10", "case11"]


def test_a_filter_prefers_whole_words(show):
    page = show("evaluate")
    for words, regions in {"TC": ["TC"] * 14, "tcia0 et": ["ET"] * 10, "A03": ["WT", "TC", "ET"], "(": []}.items():
        page.locator("#scores").get_by_role("searchbox").fill(words)
        assert column(page, "scores", "region") == regions


def test_awkward_names_stay_text(show, tmp_path):
    names = ["<img src=x onerror=alert(1)>", '" onload="alert(1)', "=1+1", "{{ 7 * 7 }}", "脑 Müller &amp;", "007"]
    note = "</script><script>alert(1)</script>"
    rows = [
        {"case": name, "doubt": 1 - index / 10, f"a_{note}": note, "wt_ml": 1}
        | {"patient": note, "time_point": name, "visit_number": index + 1}
        for index, name in enumerate(names)
    ]
    tables = {"cases": rows, "history": [{"trial": note, "network": note, "epoch": 1, "loss": 1}]}
    page = show(save(tmp_path, "predict", tables, pictures=dict.fromkeys(names, picture("measure")), note=note))
    assert column(page, "cases", "case") == texts(page, ".case strong") == names
    assert texts(page, "#notes p") == texts(page, "#failures td") == texts(page, "#change strong") == [note]
    assert column(page, "cases", f"a_{note}") == [note] * len(names)
    assert (page.locator("script").count(), page.locator("img:not(.panels img)").count()) == (1, 0)


def test_measure_plots_each_patients_volumes_in_the_order_of_time(show):
    page = show("measure")
    assert texts(page, "#tiles span")[0] == "Cases measured"
    assert texts(page, "#change strong") == ["b", "a"]
    assert texts(page, "#change figcaption span")[1] == "WT 10.0 to 40.0 mL (+300%) · ET 5.0 to 20.0 mL (+300%)"
    assert texts(page.locator("#change figure").first, "svg text")[-3:] == ["preop", "postop", "time point"]
    enhancing, ((x0, y0), (x1, y1), (x2, y2)) = points(page, "#change polyline")[2:]
    assert ((x1 - x0) / (x2 - x0), (y1 - y0) / (y2 - y0)) == pytest.approx((84 / 336, 10 / 30), abs=0.01)
    assert len(enhancing) == 2, "a volume that was not assessed is no zero"


def test_training_shows_what_ran_the_kept_checkpoints_and_the_gain_of_fine_tuning(show):
    page = show("train")
    lines = points(page, "#curves polyline")
    assert [len(line) for line in lines] == [6, 6, 3, 3] * 2
    assert [y for _, y in lines[0]] == sorted(y for _, y in lines[0]), "a falling loss runs down the page"
    rings = page.eval_on_selector_all("#curves .mark", "rings => rings.map(ring => ring.cx.baseVal.value)")
    assert rings[-2:] == [lines[-1][0][0], lines[-1][2][0]]
    assert column(page, "networks", "kept_epochs") == ["6", "2 · 6"] * 2
    assert (settings(page)["net0.epochs"], settings(page)["train.epochs"]) == ("6", "6 ran, of 300 asked for")
    assert texts(page, "#tiles strong")[0] == "0.700"
    assert column(page, "gains", "gain") == ["0.250"]
    assert texts(page, ".case strong") == ["poor", "good"]
    assert texts(page.locator(".case .legend").nth(1), "li") == ["In the cube:", "oedema", "enhancing tumour"]


def test_a_sweep_lists_the_best_trial_first_and_the_values_that_it_tried(show):
    page = show("tune")
    assert column(page, "trials", "trial") == [*map(str, range(11, 1, -1)), "0", "1"]
    assert column(page, "trials", "status")[-2:] == ["failed", "stopped"]
    assert float(column(page, "trials", "train.rate")[0]) == 1e-5
    assert page.locator("#swept figure").first.locator(".unscored").count() == 2
    legend = texts(page, "#curves .legend li")
    assert legend[0].startswith("trial 11 (train.rate=1e-05, loss=")
    assert legend[-1] == "and 2 more in history.csv"
    shown = settings(page)
    assert shown["train.rate"] == "swept: 1e-05, 0.0001, 0.001, 0.01, 0.1, 1.0"
    assert ("loss.tversky" in shown, shown["loss_options.gamma"]) == (False, "2")
