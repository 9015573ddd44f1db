import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from lhotse import CutSet

import nemo_like
from nemo_like.data.sources import read_rows
from nemo_like.inference.options import DecodeOptions
from nemo_like.viewer.dataset import make_datasets, open_sources
from nemo_like.viewer.metrics import MistakesScan, SummaryScan
from nemo_like.viewer.predictions import RowScorer, open_predictors
from tests.helpers import make_rows, read_jsonl, sound, write_rows, write_wav
from tests.viewer.corpora import (
    NUM_ROWS,
    dataset_of,
    entries_of,
    finished,
    write_corpus,
    write_out,
    write_results,
)


def scorer_of(*given, **options):
    return RowScorer(open_predictors(given, DecodeOptions(), None, **options))


def test_a_summary_stops_at_its_limit_and_can_go_on(shards):
    summary = SummaryScan(shards, limit=3)
    assert (finished(summary).num_counted, summary.seconds, summary.has_ended) == (3, {"en": 2.25}, False)
    summary.read_on()
    assert (finished(summary).num_counted, summary.num_unusable) == (NUM_ROWS, 1)


def test_the_error_rate_is_that_of_evaluate_from_a_model_and_from_its_results(model, tmp_path):
    rows = make_rows(tmp_path, 10, ["Twenty colours.", "今日は", "go on"])
    rows[1]["lang"], rows[3]["audio_filepath"] = "ja", "gone.wav"
    manifest, results = write_rows(tmp_path / "a.jsonl", rows), tmp_path / "runs" / "results.jsonl"
    scores = nemo_like.evaluate(model, manifest, output=results)
    scan = finished(MistakesScan(scorer_of(model, results), dataset_of(manifest)))
    assert scan.num_scored == scores["num_utterances"] == 9
    assert [(counts.wer, counts.num_words) for counts in scan.mistakes] == [
        (scores["wer"], scores["num_words"])
    ] * 2


def test_results_follow_their_rows_and_are_scored_against_the_mended_text(tmp_path):
    manifest, rows = write_corpus(tmp_path)
    results = write_results(tmp_path / "results.jsonl", rows[:3], {2: "the cat took tablet n2x", 3: "no"})
    scorer, dataset = scorer_of(results), dataset_of(manifest)
    first, second, third, fourth, *_ = entries_of(dataset)
    assert [scorer.scores(dataset, entry)[0].num_errors for entry in (first, second, third)] == [0, 1, 7]
    assert "no result" in scorer.scores(dataset, fourth)[0].prediction.problem

    scan = finished(MistakesScan(scorer, dataset))
    dataset.correct(second, "the cat took tablet n2x")
    dataset.exclude(third)
    assert scan.is_stale
    scan = finished(MistakesScan(scorer, dataset))
    assert (scan.mistakes[0].num_errors, scan.num_scored, scan.num_excluded) == (0, 2, 1)

    (tmp_path / "elsewhere").mkdir()
    changed = rows[2] | {"audio_filepath": str(tmp_path / "all.wav"), "text": "no"}
    moved = dataset_of(write_rows(tmp_path / "elsewhere" / "a.jsonl", [changed]))
    assert scorer.scores(moved, entries_of(moved)[0])[0].prediction.text == "no"


def figures_of(scan):
    return [(counts.wer, counts.num_words, scan.num_scored) for counts in finished(scan).mistakes]


@pytest.mark.parametrize("flags", [{}, {"language": "ja"}, {"target_language": "en"}], ids=str)
def test_a_results_file_gives_the_figures_of_the_flags_that_it_was_made_with(model, tmp_path, flags):
    rows = make_rows(tmp_path, 3, ["It's twenty-one, isn't it?", "<|0.00|> Mr. Smith<|0.20|>"])
    rows[2] |= {"lang": None} if "target_language" not in flags else {"lang": "de"}
    manifest, results = write_rows(tmp_path / "a.jsonl", rows), tmp_path / "runs" / "results.jsonl"
    scores, language = nemo_like.evaluate(model, manifest, output=results, **flags), flags.get("language")
    expected = (scores["wer"], scores["num_words"], 3)
    [dataset] = make_datasets(open_sources([manifest], language))
    given = [results] if "target_language" in flags else [results, model]
    assert set(figures_of(MistakesScan(scorer_of(*given, language=language), dataset))) == {expected}
    own = dataset_of(results)
    assert figures_of(MistakesScan(scorer_of(sources=[own.source]), own)) == [expected]
    assert scorer_of(sources=[dataset.source]).predictors == []


@pytest.mark.parametrize("kind", ["manifest", "table", "folder", "cuts", "parquet"])
def test_every_kind_of_source_and_its_mended_manifest_find_their_results(model, tmp_path, kind):
    rows = make_rows(folder := tmp_path / "set", 3, ["one", "two", "three"])
    data = write_rows(tmp_path / "set" / "a.jsonl", rows)
    if kind == "table":
        data = write_rows(
            folder / "a.csv", ["path,text,start,end", *(f"{n}.wav,w{n},0.1,0.25" for n in "012")]
        )
    elif kind == "folder":
        data.unlink()
        for number, row in enumerate(rows):
            (folder / f"{number}.txt").write_text(row["text"])
        data = folder
    elif kind == "cuts":
        CutSet([row.cut for row in read_rows(data, with_text=True)]).to_file(data := tmp_path / "cuts.jsonl")
    elif kind == "parquet":
        held = [
            {"audio": {"bytes": (folder / f"{n}.wav").read_bytes(), "path": None}, "text": "a"} for n in "012"
        ]
        pq.write_table(pa.Table.from_pylist(held), data := tmp_path / "a.parquet")
    nemo_like.evaluate(model, data, output=(results := tmp_path / "runs" / "results.jsonl"))
    marked = [row | {"pred_text": f"result {number}"} for number, row in enumerate(read_jsonl(results))]
    scorer, dataset = scorer_of(write_rows(results, marked[::-1])), dataset_of(data)
    dataset.correct(entries_of(dataset)[1], "mended")
    for shown in (dataset, dataset_of(write_out(dataset, tmp_path).path)):
        predictions = [scorer.scores(shown, entry)[0].prediction for entry in entries_of(shown)]
        assert [one.text for one in predictions] == ["result 0", "result 1", "result 2"]
        assert (predictions[1].utterance.reference, scorer.doubts(shown)) == ("mended", [])


def test_results_that_only_name_their_audio_are_paired_as_by_evaluate(tmp_path, monkeypatch):
    monkeypatch.setattr("nemo_like.viewer.predictions._NUM_SAMPLED", 1)
    rows = make_rows(tmp_path / "clean", 2, ["a red fox", "a blue dog"])
    write_wav(tmp_path / "noisy" / "0.wav", sound(0.3, seed=9))
    (tmp_path / "runs").mkdir()
    results = write_rows(tmp_path / "runs" / "old.jsonl", [row | {"pred_text": "a"} for row in rows])

    def shown(*names, text=None):
        listed = [
            {"audio_filepath": str(tmp_path / name), "text": text or rows[int(name[-5])]["text"]}
            for name in names
        ]
        scorer, dataset = scorer_of(results), dataset_of(write_rows(tmp_path / "data.jsonl", listed))
        texts = [scorer.scores(dataset, entry)[0].prediction.text for entry in entries_of(dataset)]
        return texts, scorer.doubts(dataset)[0]

    by_name = "runs/old.jsonl is paired with the rows by name: their audio cannot be compared."
    assert shown("clean/0.wav", "clean/1.wav") == (["a", "a"], by_name)
    assert shown("clean/0.wav", "clean/1.wav", "noisy/0.wav") == (["", "a", ""], by_name)
    texts, doubt = shown("clean/0.wav", "clean/1.wav", text="something else")
    assert texts == ["", ""]
    assert "holds results for other data: its rows have the same names, but other texts" in doubt


def test_a_model_transcribes_a_moved_or_corrected_row_only_once(model, tmp_path):
    rows = make_rows(tmp_path, 2)
    scorer, dataset = scorer_of(model), dataset_of(manifest := write_rows(tmp_path / "a.jsonl", rows))
    scorer.prepare(dataset, entries_of(dataset))
    dataset.correct(entries_of(dataset)[1], "three new words")
    write_rows(manifest, rows[::-1])
    write_wav(tmp_path / "0.wav", sound(0.3, seed=9))
    dataset.reread()
    moved, replaced = (scorer.scores(dataset, entry)[0] for entry in entries_of(dataset))
    assert (moved.num_words, replaced) == (3, None)


def test_two_results_files_get_names_that_differ(tmp_path):
    row = {"audio_filepath": "0.wav", "pred_text": "a"}
    paths = [tmp_path / run / "test" / "results.jsonl" for run in ("first", "second")]
    for path in paths:
        path.parent.mkdir(parents=True)
        write_rows(path, [row])
    names = [predictor.name for predictor in scorer_of(*paths).predictors]
    assert names == ["first/test/results.jsonl", "second/test/results.jsonl"]
