"""Edits in Chromium, while the source changes and other windows and viewers edit it too."""

import re
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

import nemo_like
from tests.helpers import make_rows, read_jsonl, write_rows, write_wav

TEXTS = ["one", "two", "three", "four", "five"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("corpus")


@pytest.fixture(scope="module")
def viewer(browser, folder):
    manifest = write_rows(folder / "data.jsonl", make_rows(folder, 1))
    with nemo_like.view(manifest, edits=folder / "edits.jsonl", output=folder, port=0, block=False) as viewer:
        yield viewer


@pytest.fixture
def rows(folder, tmp_path):
    """Five rows of their own for the viewer's source, which has no edits."""
    (folder / "edits.jsonl").write_text("")
    return [
        row | {"audio_filepath": str(tmp_path / row["audio_filepath"])}
        for row in make_rows(tmp_path, 5, TEXTS)
    ]


@pytest.fixture
def show(tab, folder):
    """Changes the source, and presses Reset."""

    def change(rows):
        write_rows(folder / "data.jsonl", rows)
        tab.start_again()
        tab.expect_rows(range(1, len(rows) + 1))

    return change


def correct(tab, number, text):
    tab.select(number - 1, number)
    tab.editor.fill(text)
    tab.press("Save text")
    expect(tab.rows().nth(number - 1).locator(".text")).to_have_text(text)


def exclude(tab, number):
    tab.select(number - 1, number)
    tab.press("Exclude row")
    expect(tab.rows().nth(number - 1)).to_contain_text("excluded")


def write(tab):
    """The path of the manifest that the Edits tab then writes."""
    tab.open_tab("Edits")
    tab.press("Write a new manifest")
    tab.wait_until_idle()
    expect(report := tab.page.locator("#written")).to_contain_text("Wrote")
    return Path(re.search(r" to (.+\.jsonl):", report.inner_text())[1])


def texts_in(path):
    return [row["text"] for row in read_jsonl(path)]


def test_an_exclusion_does_not_pass_to_the_rows_copy_when_the_manifest_replaces_the_source(
    tab, show, rows, folder
):
    show([*rows[:3], rows[1], rows[4]])
    exclude(tab, 4)
    write(tab).replace(folder / "data.jsonl")
    tab.start_again()
    expect(tab.rows().locator(".text")).to_have_text(kept := ["one", "two", "three", "five"])
    expect(tab.page.locator("#rows .badge.edit, #rows .problem")).to_have_count(0)
    assert texts_in(write(tab)) == kept
    expect(tab.page.locator("#edits")).to_contain_text("The source has taken in 1 of them.")


def test_findings_summary_and_edits_follow_the_deletion_of_a_line(tab, show, rows):
    write_wav(Path(rows[2]["audio_filepath"]), np.zeros(8_000))
    show(rows)
    correct(tab, 4, "mended")
    exclude(tab, 5)
    for num_rows in (5, 4):
        tab.open_tab("Summary")
        expect(tab.page.locator("#summary")).to_contain_text(f"Rests on all {num_rows} rows.")
        tab.open_tab("Browse")
        tab.choose("Findings", "Silent audio")
        tab.expect_rows([num_rows - 2])
        expect(tab.rows()).to_contain_text(re.compile("three.*silent audio"))
        show(rows[1:])
    expect(tab.rows().locator(".text")).to_have_text(["two", "three", "mended", "five"])
    expect(tab.page.locator("#rows tr.excluded .text")).to_have_text(["five"])
    assert texts_in(write(tab)) == ["two", "three", "mended"]


def test_a_correction_outlasts_that_of_its_audio_path(tab, show, rows):
    show([rows[0], rows[1] | {"audio_filepath": "typo.wav"}, rows[2]])
    correct(tab, 2, "mended")
    show(rows[:3])
    expect(tab.rows().locator(".text")).to_have_text(["one", "mended", "three"])
    written = read_jsonl(write(tab))[1]
    assert (written["audio_filepath"], written["text"]) == (rows[1]["audio_filepath"], "mended")


def test_an_edit_that_lost_its_row_is_reported_and_can_be_given_to_one(tab, show, rows):
    show(rows)
    correct(tab, 2, "mended")
    show([rows[1] | {"text": "changed by hand"}, rows[2]])
    expect(tab.page.locator("#rows .problem")).to_contain_text("1 edit")
    assert texts_in(write(tab)) == ["changed by hand", "three"]
    expect(tab.page.locator("#written .problem")).to_contain_text("1 edit matched no row")
    tab.press("Apply to row 1")
    tab.expect_rows([1], "edits")
    tab.open_tab("Browse")
    expect(tab.rows().locator(".text")).to_have_text(["mended", "three"])
    expect(tab.page.locator("#rows .problem")).to_have_count(0)
    assert texts_in(write(tab)) == ["mended", "three"]


def test_a_double_click_on_forget_spares_the_edit_that_moves_up(tab, show, rows, folder):
    show(rows)
    correct(tab, 1, "unwanted")
    correct(tab, 2, "wanted")
    show(rows[2:])
    tab.open_tab("Edits")
    tab.page.get_by_role("button", name="Forget").first.hover()
    tab.double_click_slowly()
    assert texts_in(folder / "edits.jsonl") == ["wanted"]


def test_a_second_viewer_writes_the_first_ones_edits_and_replaces_none_unseen(tab, show, rows, folder, visit):
    show(rows)
    options = {"edits": folder / "edits.jsonl", "output": folder, "port": 0, "block": False}
    with nemo_like.view(folder / "data.jsonl", **options) as second_viewer:
        second = visit(second_viewer)
        second.select(1, 2)
        second.editor.fill("the second's")
        correct(tab, 2, "the first's")
        second.press("Save text")
        expect(second.panel).to_contain_text(re.compile("Not saved. Another window.*this:the first's"))
        expect(second.editor).to_have_value("the second's")
        exclude(tab, 3)
        assert texts_in(write(second)) == ["one", "the first's", "four", "five"]
        second.press("Save text")
        expect(second.panel).to_contain_text("Saved.")
        assert texts_in(write(tab)) == ["one", "the second's", "four", "five"]


def test_a_second_window_replaces_no_correction_unseen(viewer, tab, show, rows, visit):
    show(rows)
    second = visit(viewer)
    second.select(0, 1)
    second.editor.fill("the second's")
    correct(tab, 1, "the first's")
    second.press("Save text")
    expect(second.panel).to_contain_text(re.compile("Not saved. Another window.*this:the first's"))
    assert texts_in(write(second))[0] == "the first's"
