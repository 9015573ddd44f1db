"""Going through the rows by keyboard, in Chromium."""

import numpy as np
import pytest
from lhotse import Recording, SupervisionSegment
from playwright.sync_api import expect

import nemo_like
from nemo_like.viewer.editing import split_among_cues
from nemo_like.viewer.navigation import RowSearch
from tests.helpers import RATE, read_jsonl, sound, write_rows, write_wav
from tests.viewer.corpora import dataset_of, finished, segment, write_corpus, write_results

# The model adds this many words to these rows, and so they lead the ranking in this order.
EXTRA_WORDS = {31: 9, 4: 8, 44: 7, 18: 6, 2: 5, 27: 4, 40: 3, 11: 2}


@pytest.fixture(scope="module")
def viewer(browser, tmp_path_factory):
    manifest, rows = write_corpus(tmp_path_factory.mktemp("corpus"))
    wrong = {number: rows[number - 1]["text"] + " cat" * count for number, count in EXTRA_WORDS.items()}
    results = write_results(manifest.with_name("results.jsonl"), rows, wrong)
    with nemo_like.view(manifest, results=results, port=0, block=False) as viewer:
        yield viewer


def test_twenty_rows_are_corrected_by_keyboard_alone_on_a_slow_link(visit, tmp_path):
    manifest, rows = write_corpus(tmp_path)
    heard = {number: f"heard in row {number}" for number in range(1, 46)}
    results = write_results(tmp_path / "results.jsonl", rows, heard)
    expected = [row["text"] for row in rows]
    with nemo_like.view(manifest, results=results, output=tmp_path, port=0, block=False) as viewer:
        tab = visit(viewer)
        tab.add_latency(700)
        tab.keys("Alt+j", ["14"], "Enter")
        # Nothing here waits for the page. Rows 21 and 41 start new pages.
        for number in range(14, 44):
            if number % 3 == 0:
                tab.keys(*["Alt+x"] * (number == 21), "Enter")
            elif number % 10 == 0:
                tab.keys("Alt+m", "Enter")
                expected[number - 1] = heard[number]
            elif number % 2:
                tab.keys("Control+a", [f"سلام {number}"], "Enter")
                expected[number - 1] = f"سلام {number}"
            else:
                tab.keys("Backspace", ["y, mended"], "Enter")
                expected[number - 1] = f"{expected[number - 1][:-1]}y, mended"
        tab.keys("Alt+w")
        expect(tab.page.locator("#written")).to_contain_text("20 corrected, and 1 excluded")
        tab.expect_open(44)
        expect(tab.notices).to_be_empty()
        assert tab.page.evaluate("performance.getEntriesByType('resource').at(-1).duration") >= 700
    audio = [{"audio_filepath": str(tmp_path / row["audio_filepath"])} for row in rows]
    mended = [row | path | {"text": text} for row, path, text in zip(rows, audio, expected, strict=True)]
    assert read_jsonl(tmp_path / "data.mended.jsonl") == mended[:20] + mended[21:]


def test_the_next_row_plays_by_itself_and_the_keys_are_shown(tab):
    expect(tab.page.locator("#dock kbd")).to_contain_text(["Enter", "Esc", "Alt+M", "Alt+X", "Alt+J"])
    tab.select(19, 20)
    tab.keys("Enter", "Enter")
    tab.expect_open(21)
    tab.expect_rows(range(21, 41))
    np.testing.assert_array_equal(tab.sound()[0], segment(21))
    player = tab.panel.locator("audio")
    expect(player).to_have_js_property("ended", True)
    player.evaluate("audio => { audio.loop = true; }")
    for is_paused in (False, True):
        tab.keys("Escape")
        expect(player).to_have_js_property("paused", is_paused)
    player.evaluate("audio => Object.assign(audio, {currentTime: 0.4, playbackRate: 0})")
    tab.keys("Alt+r")
    assert player.evaluate("audio => [audio.paused, audio.currentTime]") == [False, 0]
    expect(tab.editor).to_be_focused()
    tab.keys("Shift+Enter")
    tab.expect_open(20)
    tab.expect_rows(range(1, 21))
    tab.keys("Alt+j", ["45"], "Enter", "Enter")
    expect(tab.notices).to_have_text("This is the last row.")


def test_the_arrows_go_through_a_texts_lines_and_then_to_the_next_row(tab):
    tab.select(6, 7)
    tab.keys("Enter", "Control+Home", "ArrowDown", "ArrowUp")
    tab.expect_open(7)
    tab.keys("Control+End", "ArrowLeft", "ArrowDown")
    tab.expect_open(8)
    tab.keys("ArrowUp")
    tab.expect_open(7)


def test_the_keys_follow_a_filter_across_pages_and_a_reload(viewer, visit):
    tab = visit(viewer)
    tab.choose("Page size", "5 a page")
    tab.enter("Search the text", "fox")
    tab.expect_rows([5, 10, 15, 20, 25])
    tab.keys("ArrowDown", "F2")
    for number in range(5, 35, 5):
        tab.expect_open(number)
        tab.keys("Control+a", ["a wolf"], "Enter")
    tab.expect_open(35)
    tab.reload()
    tab.expect_open(35)
    tab.expect_rows([30, 35, 40, 45])
    tab.keys("ArrowUp", "ArrowUp")
    tab.expect_open(25)
    for _ in range(6):
        tab.keys("F2", "Alt+u", "PageUp")
    tab.keys("Alt+j", ["30"], "Enter", "Alt+u", "Alt+j", ["6"], "Enter")
    expect(tab.notices).to_contain_text("Browse does not list this row")
    tab.keys("Enter")
    tab.expect_open(10)


def test_a_ranking_is_redone_after_each_edit_and_still_each_row_comes_once(viewer, visit):
    tab = visit(viewer)
    tab.choose("Page size", "5 a page")
    tab.page.get_by_label("Language", exact=True).focus()
    tab.keys("Tab", "Tab")
    expect(tab.page.get_by_label("Order", exact=True)).to_be_focused()
    tab.keys("ArrowDown", "Enter")
    tab.expect_rows([31, 4, 44, 18, 2])
    expect(tab.page.locator("[role=combobox][aria-expanded=true]")).to_have_count(0)
    tab.keys("ArrowDown")
    tab.expect_open(31)
    # It keeps six errors, and so drops only a few places.
    tab.keys([" cat cat cat"])
    tab.press("Save text")
    tab.expect_rows([4, 44, 18, 31, 2])
    for number in list(EXTRA_WORDS)[1:]:
        tab.keys("Enter")
        tab.expect_open(number)
        expect(tab.page.locator("#rows tr.selected td:first-child")).to_have_text(str(number))
        # Every other row is left as it is.
        if number in (4, 18, 27):
            tab.keys("Alt+m")
            tab.press("Save text")
            tab.wait_until_idle()
    tab.keys("Shift+Enter", "Shift+Enter")
    tab.expect_open(27)
    # It has no errors by now, and still the keys go on from where it was.
    tab.reload()
    tab.keys("ArrowDown")
    tab.expect_open(40)


def test_a_long_recording_shows_its_cues_and_plays_each_alone(visit, tmp_path):
    samples, cues = 0.1 * sound(4), [(0.25, 0.5, "one two"), (1, 1.25, "three for"), (3, 0.75, "five")]
    cut = Recording.from_file(write_wav(tmp_path / "talk.wav", samples)).to_cut()
    cut.supervisions = [
        SupervisionSegment(text, "talk", start, seconds, text=text, language="en")
        for start, seconds, text in cues
    ]
    manifest = write_rows(tmp_path / "cuts.jsonl", [cut.to_dict(), cut.truncate(duration=0.9).to_dict()])
    results = tmp_path / "results.jsonl"
    write_rows(results, [cut.to_dict() | {"pred_text": "One two, three four five."}])
    with nemo_like.view(manifest, results=results, output=tmp_path, port=0, block=False) as viewer:
        tab = visit(viewer)
        with tab.stalled():
            tab.keys("ArrowDown", "F2", "Enter")
        expect(tab.editor.nth(1)).to_be_focused()
        # With no cue chosen, a key for the caret's cue would act on the first.
        tab.press("Play all")
        expect(tab.editor.nth(1)).not_to_be_focused()
        np.testing.assert_array_equal(tab.sound()[0], samples)
        times = tab.panel.locator("button.time")
        expect(times).to_have_text(["0:00.3 0:00.8", "0:01.0 0:02.3", "0:03.0 0:03.8"])
        times.nth(2).click()
        np.testing.assert_array_equal(tab.sound()[0], samples[3 * RATE : int(3.75 * RATE)])
        tab.editor.first.click()
        tab.keys("End", ["!"], "Enter")
        expect(tab.editor.nth(1)).to_be_focused()
        np.testing.assert_array_equal(tab.sound()[0], samples[RATE : int(2.25 * RATE)])
        expect(tab.panel.locator("audio")).to_have_js_property("ended", True)
        tab.keys("Alt+m", "Enter", "Enter", "Alt+w")
        tab.expect_open(2)
        expect(tab.page.locator("#written")).to_contain_text("1 corrected")
    written = read_jsonl(tmp_path / "cuts.mended.jsonl")[0]["supervisions"]
    assert [cue["text"] for cue in written] == ["one two!", "three four", "five"]


def test_a_row_is_found_by_number_file_name_or_part_of_one(tmp_path):
    names = [
        "clean/15.wav",
        "clean/5.wav",
        "noisy/5.wav",
        "007.wav",
        "Été long.flac",
        "clean/2.wav",
        "900.wav",
    ]
    dataset = dataset_of(write_rows(tmp_path / "a.jsonl", [{"audio_filepath": name} for name in names]))
    found = {
        "2": 2,
        "۳": 3,
        "5.wav": 2,
        "noisy\\5.wav": 3,
        "noisy/5": 3,
        "007": 4,
        "été": 5,
        "900": 7,
        "90": None,
    }
    for query, number in found.items():
        entry = finished(RowSearch(dataset, query)).found
        assert (entry and entry.number) == number, query


@pytest.mark.parametrize(
    ("text", "lines", "parts"),
    [
        ("Oh, a b. C d e", ["a x", "", "c d"], ["Oh, a b.", "", "C d e"]),
        ("今日は晴れ", ["今日わ", "晴れ"], ["今日は", "晴れ"]),
        ("a b", ["", ""], ["a b", ""]),
        ("", ["a", "b"], ["", ""]),
    ],
)
def test_a_recordings_prediction_is_split_among_its_cues(text, lines, parts):
    assert split_among_cues(text, lines) == parts
