"""The page in Chromium, with results files and no model."""

import gc
import itertools
import re

import numpy as np
import pytest
from markupsafe import Markup
from playwright.sync_api import expect

import nemo_like
from nemo_like.data.sources import read_rows
from nemo_like.data.sources.manifest import Manifest
from nemo_like.viewer.metrics import SummaryScan
from tests.helpers import RATE, read_jsonl, write_rows
from tests.viewer.corpora import MARKUP, segment, write_corpus, write_results

BEFORE = {
    3: "the log took tablet n3x",
    4: "the log took tablet n4x",
    10: "the box took tablet n10x",
    35: "a box shook tablet n35x",
}
AFTER = {35: "the box took tablet n35x", 41: "the dog took table n41x", 7: f"<b>{MARKUP}"}


@pytest.fixture(scope="module")
def viewer(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    manifest, rows = write_corpus(folder)
    results = [folder / run / "test" / "results.jsonl" for run in ("first", "second")]
    for path, wrong in zip(results, (BEFORE, AFTER), strict=True):
        path.parent.mkdir(parents=True)
        write_results(
            path, [row | {"audio_filepath": str(folder / row["audio_filepath"])} for row in rows], wrong
        )
    other = write_rows(folder / "<i>other.jsonl", rows[20:23])
    with nemo_like.view([manifest, other], results=results, port=0, block=False) as viewer:
        yield viewer


def test_pages_run_to_the_end_and_each_tab_keeps_its_own_place(viewer, tab, visit, monkeypatch):
    monkeypatch.setattr(SummaryScan, "default_limit", 10)
    first, second = tab, visit(viewer)
    first.expect_rows(range(1, 21))
    expect(first.position).to_have_text("Rows 1–20. More to read.")
    first.press("Next")
    first.expect_rows(range(21, 41))
    second.choose("Page size", "5 a page")
    second.expect_rows(range(1, 6))
    second.press("Next")
    second.expect_rows(range(6, 11))
    first.press("Next")
    first.expect_rows(range(41, 46))
    expect(first.position).to_have_text("Rows 41–45 of 45. End of the stream.")
    expect(first.page.get_by_role("button", name="Next")).to_be_disabled()
    first.press("Previous")
    first.expect_rows(range(21, 41))
    first.press("Reset")
    first.expect_rows(range(1, 21))
    second.press("Next")
    second.expect_rows(range(11, 16))

    second.open_tab("Summary")
    summary = second.page.locator("#summary")
    expect(summary).to_contain_text("Rests on the first 10 rows.")
    second.press("Read all rows")
    expect(summary).to_contain_text("Rests on all 45 rows. 1 row with no usable audio.")
    expect(summary.locator(".languages tbody td:nth-child(-n+2)")).to_have_text(
        ["en", "42", "hi", "1", "ja", "1"]
    )
    expect(summary.locator(".histogram > div")).to_have_text(["0.5–1 s29", "1–1.5 s15"])
    second.choose("Source and split", "<i>other.jsonl")
    expect(summary).to_contain_text("Rests on all 3 rows.")
    second.open_tab("Browse")
    expect(second.position).to_have_text("Rows 1–3 of 3. End of the stream.")
    second.select(0, 1)
    np.testing.assert_array_equal(second.sound()[0], segment(21))


def test_paging_leaves_no_old_tables_on_the_server(tab):

    def num_tables_after(num_rounds):
        for button, first in [("Next", 21), ("Previous", 1)] * num_rounds:
            tab.press(button)
            tab.expect_rows(range(first, first + 20))
        tab.wait_until_idle()
        gc.collect()
        return sum(type(kept) is Markup and kept.startswith("<table") for kept in gc.get_objects())

    assert num_tables_after(0) + 3 > num_tables_after(2)


def test_a_row_plays_exactly_its_segment_and_a_broken_one_says_why(tab):
    expect(tab.rows().nth(8)).to_contain_text("gone.wav does not exist")
    tab.select(8, 9)
    expect(tab.panel.locator(".problem")).to_contain_text("gone.wav does not exist")
    expect(tab.panel.locator("audio")).to_have_count(0)

    tab.select(10, 11)
    samples, rate = tab.sound()
    assert rate == RATE
    np.testing.assert_array_equal(samples, segment(11))
    player = tab.panel.locator("audio")
    expect(player).to_have_js_property("ended", True)
    expect(player).to_have_js_property("duration", 1)
    expect(tab.panel.locator("img.spectrogram")).to_have_js_property("naturalWidth", 600)
    expect(tab.panel.locator("svg.waveform")).to_be_visible()
    expect(tab.panel).to_contain_text(f"peak −{-20 * np.log10(np.abs(samples).max()):.1f} dBFS")
    expect(tab.panel.locator(".fields")).to_contain_text("offset7.5")
    tab.page.keyboard.press("ArrowDown")
    expect(tab.editor).to_have_value("今日はいい天気です")


def test_after_sorting_and_filtering_a_click_shows_the_row_that_was_clicked(tab):
    tab.choose("Order", "Most errors of A")
    expect(tab.position).to_contain_text("from all 45 rows")
    tab.enter("Search the text", "FOX")
    tab.expect_rows([35, 10, 5, 15, 20, 25, 30, 40, 45])
    tab.page.get_by_label("Max s").fill("0,8")
    tab.page.keyboard.press("Tab")
    tab.expect_rows([10, 15, 25, 30, 40, 45])
    tab.select(0, 10)
    np.testing.assert_array_equal(tab.sound()[0], segment(10))
    expect(tab.editor).to_have_value("the fox took tablet n10x")
    expect(tab.panel.locator(".written")).to_have_text([BEFORE[10], "the fox took tablet n10x"])
    expect(tab.panel.locator("del")).to_have_text(["fox"])
    expect(tab.panel.locator("ins")).to_have_text(["box"])
    expect(tab.panel.locator("del")).to_have_css("text-decoration-line", "line-through")
    expect(tab.panel.locator("ins")).to_have_css("text-decoration-line", "underline")

    tab.enter("Min s", "soon")
    expect(tab.position).to_contain_text("The shortest duration is 'soon'")
    tab.press("Reset")
    tab.expect_rows(range(1, 21))
    tab.enter("Language", "ja, HI")
    tab.expect_rows([12, 13])
    tab.enter("Language", "")
    tab.expect_rows(range(1, 21))
    tab.choose("Findings", "Errors")
    expect(tab.position).to_contain_text("from all 45 rows. End of the stream.")
    expect(tab.rows().filter(has_text="gone.wav")).to_have_count(1)
    expect(tab.rows().filter(has_text="n10x")).to_have_count(0)


@pytest.mark.parametrize("is_handled_first", [False, True], ids=["request", "answer"])
def test_a_late_request_or_answer_does_not_undo_a_newer_one(tab, is_handled_first):
    held = []
    tab.page.route("**/events", lambda route: held.append(route), times=1)
    tab.enter("Search the text", "n11x")
    while not held:
        tab.page.evaluate("new Promise(requestAnimationFrame)")
    answer = held[0].fetch() if is_handled_first else None
    tab.enter("Search the text", "n22x")
    tab.expect_rows([22])
    held[0].fulfill(response=answer or held[0].fetch())
    tab.wait_until_idle()
    tab.expect_rows([22])


def test_clicks_whose_answers_are_lost_count_once_each(viewer, visit):
    tab = visit(viewer)
    tab.choose("Page size", "5 a page")
    tab.expect_rows(range(1, 6))
    tab.wait_until_idle()
    is_down = True

    def lose(route):
        answer = route.fetch()
        route.abort() if is_down else route.fulfill(response=answer)

    tab.page.route("**/events", lose)
    tab.press("Next")
    expect(tab.page.locator("body")).to_have_attribute("data-notice", re.compile("does not answer"))
    tab.rows().nth(1).click()
    tab.press("Next")
    is_down = False
    tab.wait_until_idle()
    tab.page.unroute_all(behavior="wait")
    tab.expect_rows(range(11, 16))
    expect(tab.panel.locator("h2 > span")).to_have_text("Row 2")
    expect(tab.page.locator("body")).to_have_attribute("data-notice", "")
    expect(tab.page.locator("tr.selected")).to_have_count(0)
    tab.press("Reset")
    expect(tab.page.locator("tr.selected td:first-child")).to_have_text(["2"])


def test_a_page_from_an_earlier_run_is_told_to_reload(tab):
    tab.page.route(
        "**/events",
        lambda route: route.continue_(post_data=route.request.post_data_json | {"server": "old"}),
    )
    tab.press("Next")
    expect(tab.page.locator("body")).to_have_attribute("data-notice", re.compile("Reload this page"))
    tab.expect_rows(range(1, 21))


def test_two_results_show_what_was_mended_and_what_was_broken(tab):
    names = ["first/test/results.jsonl", "second/test/results.jsonl"]
    expect(tab.page.locator("#legend bdi")).to_have_text(names)
    tab.open_tab("Mistakes")
    view = tab.page.locator("#mistakes")
    expect(view).to_contain_text("Rests on all 45 rows.")
    expect(view.locator(".figure").nth(2)).to_have_text("4rows better in B")
    expect(view.locator(".figure").nth(3)).to_have_text("2rows worse in B")
    expect(view.locator(".confusions").first.locator("tbody tr").first).to_have_text("doglog2")
    expect(view.locator(".mended tbody tr").first).to_have_text("dog2")
    expect(view.locator(".broken tbody tr")).to_have_text(["tablet1"])
    tab.expect_rows([35, 3, 4, 7, 41, 35, 3, 4, 7, 35, 41], "mistakes")
    tab.select(4, 41, "mistakes")
    np.testing.assert_array_equal(tab.sound()[0], segment(41))


def test_markup_shows_as_the_characters_that_it_is(tab):
    expect(tab.rows().nth(6).locator(".text")).to_have_text(MARKUP)
    tab.select(6, 7)
    expect(tab.editor).to_have_value(MARKUP)
    expect(tab.panel.locator(".written")).to_have_text([MARKUP, f"<b>{MARKUP}"])
    expect(tab.panel.locator(".fields")).to_contain_text(MARKUP)
    expect(tab.page.locator(".own").locator("img[src=x], script, a, strong, code")).to_have_count(0)
    assert tab.page.evaluate("window.hacked") is None


def test_edits_outlast_a_restart_and_become_a_new_manifest(visit, tmp_path):
    manifest, rows = write_corpus(tmp_path)
    original = manifest.read_bytes()
    with nemo_like.view(manifest, port=0, block=False) as viewer:
        tab = visit(viewer)
        tab.select(1, 2)
        tab.editor.fill("पहला <b>सुधार</b>")
        tab.press("Save text")
        expect(tab.rows().nth(1).locator(".text")).to_have_text("पहला <b>सुधार</b>")
        for place in (2, 3):
            tab.select(place, place + 1)
            tab.press("Exclude row")
            expect(tab.rows().nth(place)).to_contain_text("excluded")
        tab.page.close()

    with nemo_like.view(manifest, output=tmp_path / "out", port=0, block=False) as viewer:
        tab = visit(viewer)
        expect(tab.rows().nth(1).locator(".text")).to_have_text("पहला <b>सुधार</b>")
        tab.open_tab("Edits")
        tab.expect_rows([2, 3, 4], "edits")
        tab.select(2, 4, "edits")
        tab.press("Undo edits")
        tab.expect_rows([2, 3], "edits")
        tab.press("Write a new manifest")
        expect(tab.page.locator("#written")).to_contain_text(
            re.compile("Wrote 44 rows.*1 corrected, and 1 excluded")
        )

    written = tmp_path / "out" / "data.mended.jsonl"
    expected = [rows[0]["text"], "पहला <b>सुधार</b>", *(row["text"] for row in rows[3:])]
    assert [row["text"] for row in read_jsonl(written)] == expected
    assert read_rows(written, with_text=True)[2].cut.start == rows[3]["offset"]
    assert manifest.read_bytes() == original


def test_an_endless_stream_can_be_retried_stopped_and_continued(visit, tmp_path, monkeypatch):
    manifest, records, failures = write_corpus(tmp_path)[0], Manifest.records, [ConnectionError("link down")]

    def flaky(source, shard):
        for index, record in enumerate(itertools.cycle(records(source, shard))):
            if index == 25 and failures:
                raise failures.pop()
            yield record

    monkeypatch.setattr(Manifest, "records", flaky)
    with nemo_like.view(manifest, port=0, block=False) as viewer:
        tab = visit(viewer)
        tab.press("Next")
        expect(tab.position).to_contain_text("The stream failed after 25 rows: That failed (link down).")
        tab.expect_rows(range(21, 26))
        assert "Traceback" not in tab.page.content()
        tab.press("Retry")
        tab.expect_rows(range(21, 41))

        tab.enter("Search the text", "absent")
        tab.press("Stop")
        expect(tab.position).to_have_text(
            re.compile(r"No rows, from the first [\d,]+ rows. Stopped.Continue")
        )
        tab.press("Continue")
        expect(tab.position).to_contain_text("Reading on…")
        tab.press("Reset")
        tab.expect_rows(range(1, 21))
