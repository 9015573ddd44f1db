import nemo_like
from nemo_like.inference.options import DecodeOptions
from nemo_like.viewer.metrics import MistakesScan, SummaryScan
from nemo_like.viewer.predictions import RowScorer, open_predictors, results_among
from tests.helpers import make_rows, write_rows
from tests.viewer.corpora import NUM_ROWS, dataset_of, entries_of, finished, write_corpus, write_results


def scorer_of(*given):
    return RowScorer(open_predictors(given, DecodeOptions(), None))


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
    far = scorer_of(write_results(tmp_path / "elsewhere" / "results.jsonl", [rows[0] | {"text": "old"}], {}))
    assert far.scores(dataset, first)[0].prediction.text == "old"
    assert (results_among([dataset_of(results).source]), results_among([dataset.source])) == ([results], [])
