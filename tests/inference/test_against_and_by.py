"""`evaluate` with saved results, `--against` and `--by`."""

import json
import shutil

import lhotse
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import nemo_like
from nemo_like import InputError
from nemo_like.inference.results_file import RESULT_FIELDS
from tests.helpers import make_rows, read_jsonl, sound, write_rows, write_wav

TEXTS = ("yes", "no go", "go on", "down")  # The model writes yes, no, go on and up.


def corpus(folder, count=8, seconds=0.4, **fields):
    rows = make_rows(folder, count, TEXTS, seconds)
    rows = [row | {"speaker": f"s{n % 3}"} | fields for n, row in enumerate(rows)]
    return write_rows(folder / "data.jsonl", rows)


def as_released(path, results):
    """Writes result rows with only the fields that release 0.1.0 gave them."""
    added = ("errors", "substitutions", "deletions", "insertions", "num_words", "scored_as", "duration")
    return write_rows(path, [{k: v for k, v in row.items() if k not in added} for row in results])


def figures(scores):
    """Without what tells how the predictions were come by."""
    rates = (
        "wer",
        "wer_interval",
        "cer",
        "num_words",
        "num_utterances",
        "num_failed",
        "num_speakers",
        "bleu",
    )
    return {key: scores.get(key) for key in rates}


@pytest.fixture(scope="module")
def speaker(taught):
    return nemo_like.load(taught, device="cpu")


@pytest.fixture(scope="module")
def saved(speaker, tmp_path_factory):
    """A manifest, the results for it in another folder, and their scores."""
    data, results = corpus(tmp_path_factory.mktemp("clean")), tmp_path_factory.mktemp("out") / "results.jsonl"
    return data, results, nemo_like.evaluate(speaker, data, output=results)


def test_a_teachers_labels_are_not_passed_off_as_true_text(speaker, cli, tmp_path):
    data = corpus(tmp_path, teacher_text="yes")  # The other six have been corrected.
    assert nemo_like.evaluate(speaker, data, output=tmp_path / "results.jsonl")["num_teacher_labels"] == 2
    assert "2 rows are a teacher's labels" in cli("evaluate", tmp_path / "results.jsonl")[1]


def test_result_rows_carry_their_counts_and_score_again_alone(saved, tmp_path):
    data, results, scores = saved
    rows = read_jsonl(results)
    assert [(row["errors"], row["num_words"]) for row in rows[:4]] == [(0, 1), (1, 2), (0, 2), (1, 1)]
    for key in ("substitutions", "deletions", "insertions", "num_words"):
        assert sum(row[key] for row in rows) == scores[key]
    old = as_released(tmp_path / "old.jsonl", rows)
    for arguments in ([results], [results, data], [results, results], [old], [old, data]):
        assert figures(nemo_like.evaluate(*arguments)) == figures(scores)
    nemo_like.evaluate(results, output=tmp_path / "again.jsonl")
    assert read_jsonl(tmp_path / "again.jsonl") == rows


def test_transcribing_results_again_drops_their_counts(speaker, saved, tmp_path):
    data, results, _ = saved
    rows = [row | {"audio_filepath": str(data.parent / row["audio_filepath"])} for row in read_jsonl(results)]
    [again] = nemo_like.transcribe(speaker, write_rows(tmp_path / "results.jsonl", rows[:1]))
    assert again.keys() & set(RESULT_FIELDS) == {"pred_text", "language", "truncated"}


def test_a_model_against_itself_or_its_results_gives_no_difference(speaker, saved):
    data, results, scores = saved
    for model, other, rows in ((speaker, speaker, data), (results, speaker, data), (results, results, None)):
        found = nemo_like.evaluate(model, rows, against=other)["against"]
        assert (found["wer"], found["difference"], found["difference_interval"]) == (scores["wer"], 0, [0, 0])
        assert found["verdict"] == "same" and found["num_utterances"] == 8


def test_only_the_rows_that_both_finished_are_compared_in_any_order(saved, tmp_path, cli):
    data, results, scores = saved
    rows = read_jsonl(results)
    rows[0] = {"audio_filepath": "0.wav", "text": "yes", "error": "data.jsonl row 1: it ran out of memory."}
    rows[1]["pred_text"], rows[2]["pred_text"] = "no go", "so so"
    other = write_rows(tmp_path / "other.jsonl", rows[:-1][::-1])
    code, out, err = cli("evaluate", results, "--against", other, "--json", data)
    assert json.loads(out) == nemo_like.evaluate(results, data, against=other)
    found = json.loads(out)["against"]
    assert code == 1 and json.loads(out)["wer"] == scores["wer"]
    assert (found["num_utterances"], found["num_only_after"], found["num_missing"]) == (6, 2, 1)
    assert (found["wer"], found["after"], found["difference"]) == (40, 30, -10)
    assert found["mended"]["num_words"] == 2 and found["broken"]["words"] == [{"word": "go", "count": 1}]
    assert "no result for 1 row, such as" in err and "row 8" in err and "row 1: it ran out of memory" in err
    out = cli("evaluate", results, "--against", other, "--by", "speaker")[1]
    assert "Too little data to tell" in out and "leaves out 2 rows" in out and "[-go on-]{+so so+}" in out
    assert "over only the rows that both finished" in out


@pytest.mark.parametrize("kind", ["new", "old, beside its audio", "old, with folders", "old, other texts"])
def test_results_for_other_data_are_refused(saved, tmp_path, kind):
    """The other data has the same names, texts and lengths, and other sound."""
    data, results, _ = saved
    rows, noisy = read_jsonl(results), corpus(tmp_path / "noisy")
    for n, row in enumerate(rows):
        write_wav(noisy.with_name(row["audio_filepath"]), sound(row["duration"], seed=50 + n))
    if kind == "old, beside its audio":
        results = as_released(shutil.copytree(data.parent, tmp_path / "clean") / "old.jsonl", rows)
    elif kind != "new":
        change = {"text": "what else"} if "texts" in kind else {}
        folder = "" if change else "clean/"
        rows = [row | {"audio_filepath": folder + row["audio_filepath"]} | change for row in rows]
        results = as_released(tmp_path / "old.jsonl", rows)
    with pytest.raises(InputError, match="holds results for other data"):
        nemo_like.evaluate(results, noisy)


def test_a_name_that_two_recordings_have_is_paired_with_neither(saved, tmp_path):
    data, results, _ = saved
    old = as_released(tmp_path / "old.jsonl", read_jsonl(results))
    scores = nemo_like.evaluate(old, [data, corpus(tmp_path / "noisy", 2, seconds=0.41)])
    assert (scores["num_utterances"], scores["num_missing"], scores["num_unused"]) == (6, 4, 2)


@pytest.mark.parametrize("is_old", [False, True])
def test_a_moved_and_mended_corpus_keeps_its_results(saved, tmp_path, caplog, is_old):
    data, results, scores = saved
    moved = shutil.copytree(data.parent, tmp_path / "moved")
    rows = [row | {"audio_filepath": str(moved / row["audio_filepath"])} for row in read_jsonl(data)]
    rows[3]["text"] = "up"
    (moved / "2.wav").unlink()
    mended = write_rows(tmp_path / "mended.jsonl", rows[:0:-1])
    results = as_released(tmp_path / "old.jsonl", read_jsonl(results)) if is_old else results
    again = nemo_like.evaluate(results, mended, normalizer="basic")
    assert again["substitutions"] == scores["substitutions"] - 1 and again["num_utterances"] == 7
    assert (again["num_unused"], again["num_other_references"], again["num_failed"]) == (1, 1, 0)
    assert "another reference for 1 row" in caplog.text and "1 result for none" in caplog.text
    assert ("scored with the normaliser auto" in caplog.text) != is_old


def test_segments_and_translations_of_one_recording_are_told_apart(tmp_path):
    write_wav(tmp_path / "a.wav", sound(3))
    rows = [
        {"audio_filepath": "a.wav", "offset": offset, "duration": 1, "text": "ja", "source_lang": "de"}
        | asked
        for offset in (0, 1, 2)
        for asked in ({}, {"task": "translate"})
    ]
    results = [row | {"pred_text": "x " * n, "language": "de"} for n, row in enumerate(rows, start=1)]
    path, output = write_rows(tmp_path / "results.jsonl", results[::-1]), tmp_path / "out.jsonl"
    scores = nemo_like.evaluate(path, write_rows(tmp_path / "data.jsonl", rows), against=path, output=output)
    assert [row["errors"] for row in read_jsonl(output)] == [1, 2, 3, 4, 5, 6]
    assert scores["num_translations"] == 3 and scores["against"]["chrf_difference"] == 0


@pytest.mark.parametrize("kind", ["table", "folder", "cuts", "cut manifest", "flags"])
def test_any_source_scores_the_same_from_its_results(speaker, tmp_path, kind):
    rows, flags = make_rows(tmp_path / "clips", 4, ("um yes", "no", "go on", "up")), {}
    cuts = [lhotse.Recording.from_file(tmp_path / f"clips/{n}.wav").to_cut() for n in range(4)]
    for n, (cut, row) in enumerate(zip(cuts, rows, strict=True)):
        said = {"text": row["text"], "language": "de", "speaker": f"s{n}"}
        cut.supervisions = [lhotse.SupervisionSegment(cut.id, cut.id, 0, cut.duration, **said)]
        (tmp_path / f"clips/{n}.txt").write_text(row["text"])
    data = {"folder": tmp_path / "clips", "flags": tmp_path / "clips", "cuts": lhotse.CutSet(cuts)}.get(kind)
    if kind == "table":
        lines = [f"clips/{n}.wav;{row['text']};0;0.3;de" for n, row in enumerate(rows)]
        data = write_rows(tmp_path / "data.csv", ["File;Sentence;Start;End;Language", *lines])
    elif kind == "cut manifest":
        lhotse.CutSet(cuts).to_file(data := tmp_path / "cuts.jsonl")
    elif kind == "flags":
        flags = {"language": "de", "target_language": "en"}
    scores = nemo_like.evaluate(speaker, data, output=(results := tmp_path / "out/results.jsonl"), **flags)
    assert scores["num_utterances"] == 4 and ("bleu" in scores) == bool(flags)
    assert (
        figures(nemo_like.evaluate(results)) == figures(nemo_like.evaluate(results, data)) == figures(scores)
    )


def test_loose_files_that_were_transcribed_find_their_rows(speaker, saved, tmp_path, monkeypatch):
    data, results, scores = saved
    monkeypatch.chdir(shutil.copytree(data.parent, tmp_path / "work/clips").parent)
    for output in ("beside.jsonl", "../elsewhere.jsonl"):
        nemo_like.transcribe(speaker, [f"clips/{n}.wav" for n in range(8)], output=output)
        assert figures(nemo_like.evaluate(output, "clips/data.jsonl")) == figures(scores)
    assert nemo_like.evaluate(results, against="beside.jsonl")["against"]["num_utterances"] == 8
    with pytest.raises(InputError, match="no text to score its predictions against"):
        nemo_like.evaluate("beside.jsonl")


def test_results_that_name_no_audio_are_paired_by_their_text(tmp_path):
    rows = [{"text": text, "pred_text": text} for text in ("a b", "c", "a b", "d e f")]
    other = write_rows(tmp_path / "other.jsonl", [rows[3] | {"pred_text": "d"}, *rows[:3]])
    found = nemo_like.evaluate(write_rows(tmp_path / "own.jsonl", rows), against=other)["against"]
    assert (found["num_utterances"], found["difference"], found["num_unused"]) == (4, -25, 0)


def test_a_torn_result_is_named_and_counted(saved, tmp_path, cli):
    (torn := tmp_path / "torn.jsonl").write_text(saved[1].read_text()[:-40])
    code, out, err = cli("evaluate", torn, "--by", "truncated", "--json")
    assert code == 1 and "torn.jsonl row 8" in err and json.loads(out)["num_failed"] == 1
    assert json.loads(out)["by"]["false"]["num_utterances"] == 7


def test_a_cut_off_file_that_transcribe_accepted_is_not_scored(speaker, tmp_path):
    data = corpus(tmp_path, 2, seconds=2.5, duration=2.5)
    (tmp_path / "1.wav").write_bytes((tmp_path / "1.wav").read_bytes()[:20_000])
    nemo_like.transcribe(speaker, data, output=(results := tmp_path / "results.jsonl"))
    assert "warning" in read_jsonl(results)[1]
    assert (
        nemo_like.evaluate(results, data)["num_failed"]
        == nemo_like.evaluate(speaker, data)["num_failed"]
        == 1
    )


def test_mistakes_are_told_before_any_decoding(speaker, saved, monkeypatch, tmp_path):
    data, results, _ = saved
    monkeypatch.setattr("nemo_like.api.evaluate_rows", None)
    for arguments, keywords, message in (
        ([speaker], {}, "needs DATA"),
        ([results], {"against": speaker}, "needs DATA"),
        ([data], {}, "no row with pred_text"),
        ([speaker, data], {"against": tmp_path / "gone.jsonl"}, "does not exist"),
        ([speaker, data], {"against": tmp_path / "gone"}, "gone"),
        ([speaker, data], {"by": "speeker"}, "Did you mean speaker"),
        ([speaker, data], {"against": results, "output": results, "overwrite": True}, "results.jsonl"),
    ):
        with pytest.raises(InputError, match=message):
            nemo_like.evaluate(*arguments, **keywords)


VALUES = st.none() | st.booleans() | st.integers(0, 40) | st.floats(-5, 99) | st.text("a1. ", max_size=3)
ROWS = st.lists(
    st.fixed_dictionaries(
        {
            "text": st.text("ab ", max_size=9),
            "pred_text": st.text("ab ", max_size=9),
            "speaker": st.sampled_from([None, "x", 7]),
            "duration": st.none() | st.floats(0.1, 500),
            "lang": st.sampled_from([None, "de", "ja"]),
            "extra": VALUES,
        }
    ),
    max_size=12,
)


@settings(max_examples=25)
@given(ROWS, st.sampled_from(["speaker", "language", "source", "duration", "extra"]))
def test_the_groups_add_up_to_the_whole(tmp_path_factory, rows, column):
    rows = [{"text": "a", "pred_text": "b", "speaker": "x", "duration": 1, "extra": 1}, *rows]
    rows = [row | {"audio_filepath": f"{n}.wav"} for n, row in enumerate(rows)]
    path = write_rows(tmp_path_factory.mktemp("by") / "results.jsonl", rows)
    scores = nemo_like.evaluate(path, by=column, against=path, normalizer="basic")
    scores["errors"] = scores["substitutions"] + scores["deletions"] + scores["insertions"]
    for key in ("errors", "num_words", "num_utterances"):
        assert sum(group[key] for group in scores["by"].values()) == scores[key]
    assert all(group["wer"] == group["against"]["wer"] for group in scores["by"].values())


@pytest.mark.parametrize(
    ("field", "values", "asked", "groups"),
    [
        ("lang", ["de", "DE", "de-AT", "German", "ja", None], "language", {"de": 4, "en": 1, "ja": 1}),
        ("speaker", [10, "9", None, " "], "client_id", {"9": 1, "10": 1, "(none)": 2}),
        (
            "duration",
            [12, 0.5, "4", 3, 999],
            "Duration",
            {"under 1 s": 1, "3 to 5 s": 2, "10 to 20 s": 1, "300 s or more": 1},
        ),
        ("age", list(range(30)), "age", {str(age): 1 for age in range(30)}),
        (
            "snr",
            [n + 0.5 for n in range(-5, 20)],
            "snr",
            dict.fromkeys(["under 0.3", "0.3 to 5.1", "5.1 to 9.9", "9.9 to 14.7", "14.7 or more"], 5),
        ),
        ("noisy", [True, False, True], "noisy", {"false": 1, "true": 2}),
    ],
)
def test_the_groups_of_a_column(tmp_path, field, values, asked, groups):
    rows = [{"text": "a", "pred_text": "a", "language": "en", field: value} for value in values]
    found = nemo_like.evaluate(write_rows(tmp_path / "results.jsonl", rows), by=asked)["by"]
    assert [(name, group["num_utterances"]) for name, group in found.items()] == list(groups.items())


def test_the_terminal_shows_only_the_groups_with_the_most_errors(tmp_path, cli):
    rows = [{"text": "a", "pred_text": "ab"[n == 140], "id": f"\x1b[2J{n}"} for n in range(150)]
    code, out, _ = cli("evaluate", write_rows(tmp_path / "results.jsonl", rows), "--by", "id")
    assert code == 0 and "100 of 150 groups" in out and r"\x1b[2J140" in out and "\x1b" not in out


def test_several_sources_are_groups_also_in_their_results(speaker, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = [
        str(corpus(tmp_path / name, count).relative_to(tmp_path)) for name, count in (("a", 2), ("b", 3))
    ]
    (tmp_path / "nemo.yaml").write_text(yaml.safe_dump([{"manifest_filepath": path} for path in paths]))
    nemo_like.evaluate(speaker, paths, output="results.jsonl")
    for data in (None, paths, "nemo.yaml"):
        groups = nemo_like.evaluate("results.jsonl", data, by="source")["by"]
        assert {name: group["num_utterances"] for name, group in groups.items()} == {paths[0]: 2, paths[1]: 3}
