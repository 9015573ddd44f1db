"""Typing is never lost, and an edit never lands on another row, however slow the link is."""

import re

import pytest
from playwright.sync_api import expect

import nemo_like
from nemo_like.errors import InputError
from nemo_like.viewer.bookmark import Bookmark, Draft
from nemo_like.viewer.dataset import EditableDataset
from tests.helpers import read_jsonl, write_rows
from tests.viewer.corpora import dataset_of, entries_of, write_corpus, write_results

# False if the browser would ask before a reload.
MAY_LEAVE = "dispatchEvent(new Event('beforeunload', {cancelable: true}))"


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    manifest, rows = write_corpus(tmp_path_factory.mktemp("corpus"))
    write_results(manifest.with_name("results.jsonl"), rows, {24: "what the model heard"})
    return manifest


@pytest.fixture(scope="module")
def viewer(browser, manifest):
    results = manifest.with_name("results.jsonl")
    with nemo_like.view(manifest, results=results, output=manifest.parent, port=0, block=False) as viewer:
        yield viewer


@pytest.fixture
def changes(manifest):
    """Gives what the test has stored so far, by row: its text, or else whether it is excluded."""

    def stored():
        dataset = dataset_of(manifest)
        edits = {entry.number: dataset.edit_of(entry) for entry in entries_of(dataset)}
        return {number: edit.text or edit.excluded for number, edit in edits.items()}

    before = stored()
    return lambda: dict(stored().items() - before.items())


def text(number):
    return f"the {'fox' if number % 5 == 0 else 'dog'} took tablet n{number}x"


def click(tab, number):
    tab.rows().locator("td:first-child").get_by_text(str(number), exact=True).click()


def test_typing_outlasts_clicks_and_a_reload(tab, changes):
    tab.select(1, 2)
    tab.editor.fill("half a thought")
    tab.select(1, 2)
    expect(tab.editor).to_have_value("half a thought")
    tab.select(2, 3)
    expect(tab.editor).to_have_value(text(3))
    expect(tab.notices).to_have_text("Typed but not saved: Row 2")
    tab.wait_until_idle()
    # The server never hears of this typing.
    tab.page.route(
        "**/events", lambda route: route.abort() if "unheard" not in tab.page.url else route.continue_()
    )
    tab.keys([" and more"])
    tab.page.evaluate("history.replaceState(null, '', '?unheard')")
    tab.reload()
    tab.expect_open(3)
    expect(tab.editor).to_have_value(f"{text(3)} and more")
    tab.press("Discard typing")
    expect(tab.editor).to_have_value(text(3))
    tab.press("Row 2")
    expect(tab.editor).to_have_value("half a thought")
    assert changes() == {}
    tab.press("Save text")
    expect(tab.panel).to_contain_text("Saved.")
    assert changes() == {2: "half a thought"}


def test_keys_just_after_a_click_or_a_save_are_all_kept(tab, changes):
    tab.select(0, 1)
    with tab.stalled():
        click(tab, 4)
        tab.keys([" one"])
        tab.press("Save text")
        tab.keys([" two"])
        tab.press("Save text")
        tab.keys([" three"])
    expect(tab.editor).to_have_value(f"{text(4)} one two three")
    expect(tab.panel).to_contain_text("Not saved yet.")
    assert changes() == {4: f"{text(4)} one two"}
    tab.press("Discard typing")


def test_down_then_exclude_excludes_the_new_row_even_on_the_next_page(tab, changes):
    tab.select(4, 5)
    with tab.stalled():
        tab.keys("ArrowDown")
        tab.press("Exclude row")
        click(tab, 20)
        tab.keys("ArrowDown")
        tab.press("Exclude row")
    assert changes() == {6: True, 21: True}


def test_a_double_click_on_exclude_or_include_counts_once(tab, changes):
    tab.select(7, 8)
    tab.editor.fill("kept")
    tab.press("Save text")
    for name in ("Exclude row", "Include row"):
        tab.page.get_by_role("button", name=name).hover()
        tab.double_click_slowly()
        assert ("excluded" in tab.rows().nth(7).inner_text()) == (name == "Exclude row")
    assert changes() == {8: "kept"}


def test_keys_that_wait_for_a_row_do_what_they_would_have_done(tab, changes):
    devtools = tab.page.context.new_cdp_session(tab.page)
    with tab.stalled():
        tab.keys(
            "Alt+j", ["22"], "Enter", "Backspace", "Home", "Delete", ["T"], "End", "Control+Backspace", ["A"]
        )
        tab.keys("ArrowLeft", ["é"], "Enter", "Control+a")
        devtools.send("Input.imeSetComposition", {"text": "きょう", "selectionStart": 3, "selectionEnd": 3})
        tab.page.keyboard.insert_text("今日")
        tab.keys("Enter", "Alt+m", ["!"], "Enter", "Alt+x")
    assert changes() == {22: "The dog took tablet éA", 23: "今日", 24: "what the model heard!", 25: True}


def test_keys_for_a_row_that_does_not_come_land_on_no_other(tab, changes):
    tab.select(0, 1)
    with tab.stalled():
        assert tab.page.evaluate(MAY_LEAVE)
        tab.keys("Alt+j", ["absent.wav"], "Enter", ["new words"], "Enter", "Alt+x")
        assert not tab.page.evaluate(MAY_LEAVE)
    expect(tab.notices).to_contain_text(re.compile("No row has that.*were not used: new words"))
    expect(tab.editor).to_have_value(text(1))
    assert changes() == {}


def test_keys_that_type_are_no_commands_and_commands_work_in_any_layout(tab, changes):
    devtools = tab.page.context.new_cdp_session(tab.page)

    def press(key, code, modifiers=0, **more):
        for kind in ("rawKeyDown", "keyUp"):
            event = {"type": kind, "key": key, "code": code, "modifiers": modifiers}
            devtools.send("Input.dispatchKeyEvent", event | more)

    tab.select(9, 10)
    tab.keys("Enter")
    devtools.send("Input.imeSetComposition", {"text": "か", "selectionStart": 1, "selectionEnd": 1})
    press("Enter", "Enter")
    tab.page.keyboard.insert_text("蚊")
    # AltGr, as Windows reports it.
    press("ź", "KeyX", modifiers=3)
    tab.wait_until_idle()
    expect(tab.editor).to_have_value(f"{text(10)}蚊")
    assert changes() == {}
    tab.press("Discard typing")
    press("ط", "KeyX", modifiers=1)
    press("Enter", "Enter", autoRepeat=True)
    tab.wait_until_idle()
    tab.expect_open(10)
    assert changes() == {10: True}


def test_the_key_that_writes_saves_the_open_row_and_says_what_is_left_out(tab, manifest):
    tab.select(16, 17)
    tab.keys([" left"], "ArrowDown", [" last"], "Alt+w")
    expect(tab.page.locator("#written")).to_contain_text("Wrote")
    expect(tab.notices).to_contain_text(re.compile("Row 17.*lacks the typing that is not saved"))
    written = {row["text"] for row in read_jsonl(manifest.with_name("data.mended.jsonl"))}
    assert {text(17), f"{text(18)} last"} <= written
    tab.press("Row 17")
    tab.press("Discard typing")


def test_a_failed_save_is_shown_and_can_be_made_again(tab, changes, monkeypatch):
    def refuse(*_, **__):
        raise InputError("The disk is full.")

    tab.select(13, 14)
    with monkeypatch.context() as patch:
        patch.setattr(EditableDataset, "correct", refuse)
        tab.keys([" now"], "Enter")
        expect(tab.notices).to_have_text("Row 14 was not saved. The disk is full.")
    tab.press("Row 14")
    expect(tab.panel.locator(".problem")).to_have_text("Not saved. The disk is full.")
    tab.keys("Enter")
    tab.wait_until_idle()
    expect(tab.notices).to_be_empty()
    assert changes() == {14: f"{text(14)} now"}


def test_another_windows_correction_is_replaced_only_after_it_was_shown(tab, manifest, changes):
    tab.select(15, 16)
    tab.editor.fill("mine")
    other = dataset_of(manifest)
    other.correct(entries_of(other)[15], "theirs")
    tab.press("Save text")
    expect(tab.panel).to_contain_text(re.compile("Not saved. Another window.*replace this:theirs"))
    expect(tab.editor).to_have_value("mine")
    assert changes() == {16: "theirs"}
    tab.press("Save text")
    expect(tab.panel).to_contain_text("Saved.")
    assert changes() == {16: "mine"}


def test_a_restart_keeps_the_place_and_the_typing_though_the_rows_have_moved(visit, tmp_path):
    manifest, rows = write_corpus(tmp_path)
    with nemo_like.view(manifest, port=0, block=False) as viewer:
        tab = visit(viewer)
        tab.choose("Page size", "5 a page")
        tab.enter("Search the text", "fox")
        tab.expect_rows([5, 10, 15, 20, 25])
        tab.select(4, 25)
        tab.keys([" gone"], "PageDown", [" draft"])
        expect(tab.editor).to_have_value(f"{text(30)} draft")
        tab.wait_until_idle()
        tab.page.close()

    write_rows(manifest, rows[1:24] + rows[25:])
    # On another port, so nothing comes from the browser's own storage.
    with nemo_like.view(manifest, port=0, block=False) as viewer:
        tab = visit(viewer)
        tab.expect_open(28)
        expect(tab.editor).to_have_value(f"{text(30)} draft")
        expect(tab.page.get_by_label("Search the text")).to_have_value("fox")
        tab.expect_rows([4, 9, 14, 19, 28])
        tab.keys("Enter", "Enter")
        tab.expect_open(33)
        tab.open_tab("Edits")
        expect(tab.page.locator("#edits")).to_contain_text(f"{text(25)} gone")
        expect(tab.rows("edits")).to_contain_text([f"{text(30)} draft"])


def test_a_save_made_while_the_viewer_is_down_arrives_after_its_restart(visit, tmp_path):
    manifest = write_corpus(tmp_path)[0]
    with nemo_like.view(manifest, port=0, block=False) as viewer:
        tab, port = visit(viewer), int(viewer.url.rpartition(":")[2].strip("/"))
        tab.select(0, 1)
    tab.keys([" late"], "Enter", "Alt+x")
    expect(tab.page.locator("body")).to_have_attribute("data-notice", re.compile("does not answer"))
    with nemo_like.view(manifest, port=port, block=False):
        expect(tab.page.locator("body")).to_have_attribute("data-notice", re.compile("Reload this page"))
        tab.reload()
        expect(tab.rows().nth(0).locator(".text")).to_have_text(f"{text(1)} late")
        expect(tab.rows().nth(1)).to_contain_text("excluded")
        tab.expect_open(2)
        expect(tab.notices).to_be_empty()


def test_drafts_are_shared_among_viewers_and_a_newer_or_damaged_bookmark_is_left_alone(tmp_path):
    dataset = dataset_of(write_rows(tmp_path / "data.jsonl", [{"audio_filepath": "a.wav"}]))
    one, other, draft = Bookmark(dataset, 0), Bookmark(dataset, 3), Draft(number=1, text="é \ud83d", seen="")
    one.keep_draft("0:a", draft)
    other.keep_draft("3:b", draft)
    assert one.drafts() == {"0:a": draft, "0:b": draft}
    for stored, message in (
        ({"format_version": 2}, "Upgrade"),
        ({"format_version": 1, "drafts": 1}, "damaged"),
    ):
        write_rows(one.path, [stored])
        with pytest.raises(InputError, match=message):
            one.keep_draft("0:a", None)
        assert read_jsonl(one.path) == [stored]
