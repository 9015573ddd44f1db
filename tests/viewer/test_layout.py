"""What can be seen, and where, in Chromium."""

import pytest
from playwright.sync_api import expect

import nemo_like
from tests.helpers import write_rows
from tests.viewer.browser import LAPTOP
from tests.viewer.corpora import write_corpus, write_results

PERSIAN = "iPhone را دیروز خریدم."
# How far an element's text is from its left and right edges.
MARGINS = """element => {
    const range = new Range(), box = element.getBoundingClientRect();
    range.selectNodeContents(element);
    return [range.getBoundingClientRect().left - box.left, box.right - range.getBoundingClientRect().right];
}"""


@pytest.fixture(scope="module")
def viewer(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    manifest, rows = write_corpus(folder)
    rows[1] |= {"text": PERSIAN, "lang": "fa"}
    results = [write_results(folder / f"{name}.jsonl", rows, {33: "nothing like it"}) for name in "ab"]
    with nemo_like.view(write_rows(manifest, rows), results=results, port=0, block=False) as viewer:
        yield viewer


@pytest.mark.parametrize("width", [600, 960])
def test_a_clicked_rows_panel_is_in_sight_in_a_narrow_window(tab, width):
    tab.page.set_viewport_size({"width": width, "height": 700})
    for number in (1, 20):
        tab.rows().nth(number - 1).evaluate("row => row.scrollIntoView()")
        tab.select(number - 1, number)
        for part in ("h2", "audio", "textarea", "button.primary"):
            expect(tab.panel.locator(part)).to_be_in_viewport(ratio=0.99)
    assert tab.page.evaluate("document.documentElement.scrollWidth") <= width
    tab.page.set_viewport_size(LAPTOP)


def test_persian_starts_at_the_right_even_after_a_latin_word(tab):
    tab.select(1, 2)
    for text in (
        tab.rows().nth(1).locator(".text"),
        tab.rows().nth(1).locator(".diff"),
        tab.panel.locator(".written"),
        tab.panel.locator(".fields td", has_text=PERSIAN),
    ):
        left, right = text.first.evaluate(MARGINS)
        assert left > 20 > right
    expect(tab.editor).to_have_css("direction", "rtl")
    left, right = tab.rows().first.locator(".text").evaluate(MARGINS)
    assert left < 20 < right


def test_mistakes_has_the_rows_that_both_models_get_wrong(tab):
    tab.open_tab("Mistakes")
    expect(tab.rows("mistakes").first).to_contain_text("n33x")
