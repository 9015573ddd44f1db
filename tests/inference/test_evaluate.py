import pytest

import nemo_like
from nemo_like.data import corpus
from nemo_like.data.index import RowIndex
from nemo_like.inference import evaluate
from nemo_like.inference.bulk import RowResult
from nemo_like.inference.inputs import Clip
from nemo_like.inference.results import Transcript
from tests.helpers import make_rows, write_rows


@pytest.mark.parametrize(
    ("text", "own", "flag", "num_words"),
    [
        ("um I can't say", None, None, 4),
        ("um I can't say", "en", "de", 4),
        ("wir kommen um drei", None, None, 4),
        ("um drei", None, "de", 2),
    ],
)
@pytest.mark.parametrize("detected", ["en", "de"])
def test_the_model_does_not_choose_the_normaliser(
    model, tmp_path, monkeypatch, text, own, flag, num_words, detected
):
    def transcribe_rows(model, rows, options, overrides, **others):
        [row] = rows
        clip = Clip(row.where, 1.0, list, evaluate.slots_of(row.cut, overrides))
        return [RowResult(row, clip, Transcript("I can not say", detected, truncated=False))]

    monkeypatch.setattr(evaluate, "transcribe_rows", transcribe_rows)
    data = write_rows(tmp_path / "test.jsonl", [make_rows(tmp_path, 1)[0] | {"text": text, "lang": own}])
    scores = nemo_like.evaluate(model, data, language=flag)
    assert scores["num_words"] == num_words and (scores["wer"] == 0) == ("say" in text)


def test_a_language_that_training_detected_is_not_the_references():
    assert evaluate.reference_language({"source_lang": "de"}) == "de"
    assert evaluate.reference_language({"source_lang": "de", "task": "translate"}) == "en"
    assert evaluate.reference_language({"source_lang": "de", evaluate.DETECTED_FIELD: True}) is None


@pytest.mark.parametrize(("given", "expected"), [(None, None), ("de", "de")])
def test_training_scores_by_a_language_only_if_it_was_given(model, tmp_path, monkeypatch, given, expected):
    path = write_rows(tmp_path / "val.jsonl", [row | {"lang": None} for row in make_rows(tmp_path, 2)])
    slots = evaluate.slots_of(
        corpus.Corpus(
            RowIndex.open("data.val", path, None),
            model,
            given,
            detect_languages=lambda audio: ["hi"] * len(audio),
        )[0].cut
    )
    assert slots["source_lang"] == (given or "hi") and evaluate.reference_language(slots) == expected
