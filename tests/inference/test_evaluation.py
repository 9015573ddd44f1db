import pytest

import nemo_like
from nemo_like.inference import evaluation
from nemo_like.inference.results import Result
from nemo_like.inference.transcriber import Clip, Transcript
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
        clip = Clip(row.where, 1.0, list, evaluation.slots_of(row.cut, overrides))
        return [Result(row, clip, Transcript("I can not say", detected, truncated=False))]

    monkeypatch.setattr(evaluation, "transcribe_rows", transcribe_rows)
    data = write_rows(tmp_path / "test.jsonl", [make_rows(tmp_path, 1)[0] | {"text": text, "lang": own}])
    scores = nemo_like.evaluate(model, data, language=flag)
    assert scores["num_words"] == num_words and (scores["wer"] == 0) == ("say" in text)


def test_a_language_that_training_detected_is_not_the_references():
    assert evaluation.reference_language({"source_lang": "de"}) == "de"
    assert evaluation.reference_language({"source_lang": "de", "task": "translate"}) == "en"
    assert evaluation.reference_language({"source_lang": "de", evaluation.DETECTED_FIELD: True}) is None
