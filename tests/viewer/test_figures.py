"""The predictions and figures in Chromium, beside those of `evaluate`."""

import re
import shutil

import pytest
from playwright.sync_api import expect

import nemo_like
from tests.helpers import make_rows, read_jsonl, sound, write_rows, write_wav
from tests.viewer.corpora import dataset_of, entries_of, write_out

TEXTS = ["the red fox", "a blue dog", "one green hen"]
PREDICTIONS = ["the red fox", "a glue log", "one green pen"]
LANGUAGES = ["de", "DE", "de-AT", "German"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("corpus")


@pytest.fixture(scope="module")
def results(folder):
    """For the clean clips, as `evaluate` saves them, and far from the audio."""
    for seed, kind in enumerate(("clean", "noisy")):
        for number in range(3):
            write_wav(folder / kind / f"{number}.wav", sound(0.4, 10 * seed + number))
        rows = [{"audio_filepath": f"{n}.wav", "text": text, "lang": "en"} for n, text in enumerate(TEXTS)]
        write_rows(folder / kind / f"{kind}.jsonl", rows)
    given = [row | {"pred_text": text} for row, text in zip(rows, PREDICTIONS, strict=True)]
    path = folder / "runs" / "results.jsonl"
    nemo_like.evaluate(
        write_rows(folder / "clean" / "raw.jsonl", given), folder / "clean" / "clean.jsonl", output=path
    )
    return path


@pytest.fixture(scope="module")
def viewer(browser, folder, results):
    clean = read_jsonl(folder / "clean" / "clean.jsonl")
    both = [
        row | {"audio_filepath": f"{kind}/{row['audio_filepath']}"}
        for kind in ("noisy", "clean")
        for row in clean
    ]
    dataset = dataset_of(folder / "clean" / "clean.jsonl", folder / "edits.jsonl")
    dataset.correct(entries_of(dataset)[1], "a glue dog")
    shutil.copy(folder / "clean" / "0.wav", folder / "copy.wav")
    names = ["clean/0.wav", "clean/1.wav", "clean/2.wav", "copy.wav"]
    table = [
        "path,sentence,lang",
        *(f"{name},ja,{code}" for name, code in zip(names, LANGUAGES, strict=True)),
    ]
    sources = [
        folder / "clean" / "clean.jsonl",
        folder / "noisy" / "noisy.jsonl",
        write_rows(folder / "both.jsonl", both),
        write_out(dataset, folder).path,
        write_rows(folder / "table.csv", table),
    ]
    with nemo_like.view(sources, results=results, port=0, block=False) as viewer:
        yield viewer


def switch(tab, source, name="Browse"):
    tab.choose("Source and split", source)
    tab.open_tab(name)
    tab.wait_until_idle()
    return tab.page.locator("#rows" if name == "Browse" else f"#{name.lower()}")


def test_results_for_the_clean_clips_are_not_shown_for_the_noisy_ones(tab):
    view = switch(tab, "both.jsonl")
    scores = [*["No prediction"] * 3, "No errors", "2 errors", "1 error"]
    expect(view.locator(".prediction .meta")).to_contain_text(scores)
    expect(view.locator(".problem")).to_have_count(0)
    view = switch(tab, "both.jsonl", "Mistakes")
    expect(view).to_contain_text(re.compile("Left out: 3 with no.*33.33%WER: 3 in 9 words"))


def test_results_for_other_data_are_called_that(tab):
    for name in ("Browse", "Mistakes"):
        view = switch(tab, "noisy.jsonl", name)
        expect(view.locator(".problem")).to_contain_text("runs/results.jsonl holds results for other data")
        expect(view.locator(".diff, .figures")).to_have_count(0)


def test_a_corrected_row_keeps_its_prediction_in_the_mended_manifest(tab):
    row = switch(tab, "clean.mended.jsonl").locator("tr[data-row]").nth(1)
    expect(row.locator(".text")).to_have_text("a glue dog")
    expect(row.locator(".prediction")).to_contain_text(re.compile("1 error in 3 words.*doglog"))


def test_rankings_are_redone_after_an_edit(tab):
    switch(tab, "clean.jsonl", "Mistakes")
    tab.expect_rows([2, 3], "mistakes")
    tab.open_tab("Browse")
    tab.choose("Order", "Most errors")
    tab.expect_rows([2, 3, 1])
    tab.select(2, 1)
    tab.editor.fill("nothing like it")
    tab.press("Save text")
    tab.expect_rows([1, 2, 3])
    tab.open_tab("Mistakes")
    tab.expect_rows([1, 2, 3], "mistakes")
    tab.press("Undo edits")
    tab.expect_rows([2, 3], "mistakes")


def test_summary_counts_one_language_however_it_is_written(tab):
    cells = switch(tab, "table.csv", "Summary").locator(".languages tbody td")
    expect(cells).to_have_text(["de", "4", "0.0004", "100%"])


def test_a_finding_in_a_csv_names_the_tables_row(tab):
    switch(tab, "table.csv")
    tab.choose("Findings", "Duplicate")
    tab.expect_rows([4])
    tab.select(0, 4)
    expect(tab.panel.locator(".finding")).to_contain_text("it has the same audio as row 1, with")
    expect(tab.panel.locator(".fields")).to_contain_text("table.csv line 5")


def test_a_cut_off_file_and_translations_give_the_figures_of_evaluate(model, visit, tmp_path):
    rows = make_rows(tmp_path, 4, ["Twenty colours.", "It is 21 o'clock, isn't it?"])
    rows[1] |= {"lang": "de", "target_lang": "en"}
    rows[2] |= {"lang": "ja", "task": "translate"}
    rows[3] |= {"duration": 3}
    cut_off = write_wav(tmp_path / "3.wav", sound(3))
    cut_off.write_bytes(cut_off.read_bytes()[: cut_off.stat().st_size // 3])
    manifest, results = write_rows(tmp_path / "data.jsonl", rows), tmp_path / "runs" / "results.jsonl"
    scores = nemo_like.evaluate(model, manifest, output=results)
    assert (scores["num_failed"], scores["num_translations"]) == (1, 2)
    with nemo_like.view(manifest, model=model, results=results, port=0, block=False) as viewer:
        tab = visit(viewer)
        expect(tab.rows().nth(3)).to_contain_text("cut off")
        tab.open_tab("Mistakes")
        expect(view := tab.page.locator("#mistakes")).to_contain_text("Rests on all 4 rows. Left out: 1 with")
        for side in "AB":
            expect(view).to_contain_text(
                re.compile(rf"{scores['wer']:.2f}%{side}WER: \d+ in {scores['num_words']} words")
            )
            expect(view).to_contain_text(f"{scores['bleu']:.2f}{side}BLEU")
            expect(view).to_contain_text(f"{scores['chrf']:.2f}{side}chrF")
