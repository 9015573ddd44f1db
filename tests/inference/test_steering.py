"""Hotwords and prompts, which steer how a model spells."""

import pytest

import nemo_like
from nemo_like import InputError
from nemo_like.text.metrics import Utterance, score
from tests.helpers import DEMO, RATE, read_jsonl, sound, write_rows


def test_a_thousand_unspoken_terms_leave_ordinary_words_alone(whisper_tiny, test_data, chapter_transcript):
    chapter, terms = test_data / "speech/long/chapter.jsonl", test_data / "cases/unspoken-terms.txt"
    [row] = read_jsonl(chapter)
    plain = score([Utterance("", row["text"], chapter_transcript.text, row["lang"])])
    steered = nemo_like.evaluate(whisper_tiny, chapter, hotwords=terms)
    assert steered["wer"] <= plain["wer"] + 0.5


def test_spoken_names_are_found_and_a_stream_writes_the_same(whisper_tiny, test_data, tmp_path):
    folder = test_data / "speech/librispeech"
    rows = [row for row in read_jsonl(folder / "train.jsonl") if "poyser" in row["text"]]
    rows = [row | {"audio_filepath": str(folder / row["audio_filepath"])} for row in rows[:6]]
    terms = folder / "terms.txt"
    scores = nemo_like.evaluate(
        whisper_tiny, write_rows(tmp_path / "rows.jsonl", rows), terms=terms, hotwords=terms
    )
    assert scores["terms"]["error_rate"] < 35
    path = rows[0]["audio_filepath"]
    whole = whisper_tiny.transcribe(path, hotwords=terms).text
    assert "Poyser" in whole and "".join(whisper_tiny.stream(path, hotwords=terms)) == whole


def test_a_prompt_and_hotwords_steer_the_spelling(whisper_tiny):
    """Counted over several clips, since any one word can be a near-tie that the processor decides."""
    rows, terms = read_jsonl(DEMO / "test.jsonl")[:8], (DEMO / "terms.txt").read_text().splitlines()

    def count_right(**options):
        found = whisper_tiny.transcribe([DEMO / r["audio_filepath"] for r in rows], language="en", **options)
        pairs = [(row["text"].lower(), one.text.lower()) for row, one in zip(rows, found, strict=True)]
        return sum(term.lower() in said and term.lower() in heard for said, heard in pairs for term in terms)

    assert count_right() <= 1  # Of 12.
    assert count_right(hotwords=terms) >= 6 and count_right(prompt=", ".join(terms) + ".") >= 6
    with pytest.raises(InputError, match="the limit is 223"):
        count_right(prompt="word " * 300)


def test_canary_takes_a_prompt_as_its_context_and_hotwords_in_a_beam(canary, caplog):
    def special(**options):
        return canary.transcribe(sound(0.5), RATE, language="en", keep_special_tokens=True, **options).text

    assert special(prompt="No.") == special(decodercontext="No.") != special()
    assert special(hotwords="Yes, 港", beam=3).endswith("Yes, we can.<|endoftext|>")
    assert "the hotword 港 has characters" in caplog.text
