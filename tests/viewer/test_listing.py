from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nemo_like
from nemo_like.inference.options import DecodeOptions
from nemo_like.viewer import listing
from nemo_like.viewer.dataset import make_datasets, open_sources
from nemo_like.viewer.listing import Listing, Ranking, RowFilter, sort_orders
from nemo_like.viewer.predictions import RowScorer, open_predictors
from tests.helpers import make_rows, write_rows, write_wav
from tests.viewer.corpora import NUM_ROWS, dataset_of, entries_of, finished


def page(scan, start=0, size=100):
    scan.turn_to(start, size)
    return [entry.number for entry in finished(scan).page()]


@settings(max_examples=25)
@given(st.sampled_from(["", "fox"]), st.lists(st.tuples(st.integers(0, 50), st.integers(1, 7)), max_size=6))
def test_any_page_is_that_stretch_of_the_matches_however_little_is_remembered(shards, search, pages):
    matches = list(range(5, NUM_ROWS + 1, 5) if search else range(1, NUM_ROWS + 1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(listing, "_NUM_REMEMBERED", 8)
        scan = Listing(shards, RowFilter(search))
    for start, size in pages:
        shown = page(scan, start, size)
        assert shown == matches[scan.start :][:size] != []
        assert scan.start == start or start >= len(matches)


def test_a_page_reads_one_row_past_itself_and_so_knows_the_end(shards):
    scan = Listing(shards, RowFilter())
    page(scan, 0, 15)
    assert (scan.num_read, scan.has_next) == (16, True)
    page(scan, 30, 15)
    assert (scan.has_ended, scan.has_next) == (True, False)
    assert shards.record_at(31).where.endswith("part_2.jsonl row 1")


def test_a_search_ignores_case_and_unicode_form_and_finds_mended_text(tmp_path):
    dataset = dataset_of(
        write_rows(tmp_path / "a.jsonl", make_rows(tmp_path, 3, ["Cafe\u0301  noir", "tea", "(x"]))
    )
    dataset.correct(entries_of(dataset)[1], "café NOIR")
    for search, numbers in (("CAFÉ noir", [1, 2]), ("tea", [2]), ("(", [3]), ("milk", [])):
        assert page(Listing(dataset, RowFilter.parse(search, "", "", "", ""))) == numbers


def test_the_findings_filter_agrees_with_check_over_several_rounds(model, tmp_path, monkeypatch):
    rows = make_rows(tmp_path, 6, "abcdef")
    write_wav(tmp_path / "1.wav", np.zeros(8_000))
    rows[2]["lang"], rows[3]["audio_filepath"] = "fr", "gone.wav"
    manifest = write_rows(tmp_path / "a.jsonl", [*rows, rows[0]])
    monkeypatch.setattr("nemo_like.viewer.scan._FIRST_ROUND", 2)
    dataset = dataset_of(manifest, model=model)
    assert page(Listing(dataset, RowFilter(finding="Silent audio")), size=1) == [2]
    assert not dataset.findings.has_ended
    assert page(Listing(dataset, RowFilter(finding="Duplicate"))) == [7]
    errors = {
        found["row"] for found in nemo_like.check(manifest, model)["findings"] if found["severity"] == "error"
    }
    assert page(Listing(dataset, RowFilter(finding="Errors"))) == sorted(errors) == [2, 3, 4]


def test_only_the_splits_that_are_named_are_offered(tmp_path):
    for split in ("train", "dev", "test"):
        write_wav(tmp_path / "set" / split / f"{split}.wav", np.zeros(800))
    corpora = make_datasets(open_sources([{"path": tmp_path / "set", "split": "test, dev"}], None))
    assert [dataset.label for dataset in corpora] == ["set · test", "set · dev"]
    assert [[Path(entry.audio_path).stem for entry in entries_of(c)] for c in corpora] == [["test"], ["dev"]]
    assert corpora[0].edits.path != corpora[1].edits.path


def test_a_ranking_keeps_only_the_leaders(shards, monkeypatch):
    monkeypatch.setattr(listing, "_NUM_RANKED", 4)
    assert page(Ranking(shards, RowFilter(), sort_orders(RowScorer())["Longest"], RowScorer())) == [
        2,
        5,
        8,
        11,
    ]
    assert page(Ranking(shards, RowFilter(), sort_orders(RowScorer())["Shortest"], RowScorer())) == [
        3,
        6,
        12,
        15,
    ]


@settings(max_examples=25)
@given(st.sampled_from(["", "fox"]), st.lists(st.integers(1, 9), max_size=5), st.integers(1, 7))
def test_it_turns_to_the_page_of_any_row_however_little_is_remembered(shards, search, fifths, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(listing, "_NUM_REMEMBERED", 8)
        scan = Listing(shards, RowFilter(search))
        scan.turn_to(0, size)
        for number in (5 * fifth for fifth in fifths):
            scan.turn_to_row(number)
            assert number in [entry.number for entry in finished(scan).page()]
            assert scan.page()[0].number == (scan.start + 1) * (5 if search else 1)


@settings(max_examples=20, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 11), st.integers(0, 4)), max_size=8), st.sampled_from([2, 100]))
def test_a_ranking_that_has_followed_edits_equals_a_new_one(tmp_path_factory, edits, num_ranked):
    folder = tmp_path_factory.mktemp("ranked")
    rows = make_rows(folder, 12, ["word " * (1 + index % 4) for index in range(12)])
    results = write_rows(folder / "results.jsonl", [row | {"pred_text": "word"} for row in rows])
    dataset, scorer = dataset_of(results), RowScorer(open_predictors([results], DecodeOptions(), None))
    ranking = partial(Ranking, dataset, RowFilter(), sort_orders(scorer)["Most errors"], scorer)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(listing, "_NUM_RANKED", num_ranked)
        kept = finished(ranking())
        for index, num_words in edits:
            dataset.correct(entries_of(dataset)[index], "word " * num_words)
            assert page(kept) == page(ranking())


def test_the_language_filter_knows_a_languages_other_names(tmp_path):
    names = ["de", "DE", "de-AT", "German", "en"]
    rows = [row | {"lang": name} for row, name in zip(make_rows(tmp_path, 5), names, strict=True)]
    dataset = dataset_of(write_rows(tmp_path / "a.jsonl", rows))
    for typed, numbers in (("de", [1, 2, 3, 4]), ("german", [1, 2, 3, 4]), ("de_at", [3]), ("none", [])):
        assert page(Listing(dataset, RowFilter.parse("", "", "", typed, ""))) == numbers
