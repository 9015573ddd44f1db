"""whisper-tiny hears the demo's clips joined. A bias makes it misbehave as a damaged model does."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import nemo_like
from nemo_like.data.loading import load_audio
from nemo_like.data.sources import read_rows
from nemo_like.inference import decode, hypothesis
from nemo_like.text.metrics import Utterance, score
from nemo_like.text.words import split_words
from tests.helpers import RATE, SHIPPED, write_wav


@pytest.fixture(scope="module")
def sentences():
    rows = [row for row in read_rows(SHIPPED / "scored.jsonl", with_text=True) if row.fields["lang"] == "en"]
    return [(load_audio(row.cut), row.fields["text"]) for row in (rows[9], rows[20], rows[23])]


@pytest.fixture
def dictation(sentences):
    return np.concatenate([audio for audio, _ in sentences])


@pytest.fixture
def damage(monkeypatch):
    """`bias(hyp, logits, tokens)` then has its say in every search."""
    arguments = decode.WindowDecoder._search_arguments

    def install(bias):
        def biased(self, hyps, beam):
            biases = [lambda logits, tokens, hyp=hyp: bias(hyp, logits, tokens) for hyp in hyps]
            return arguments(self, hyps, beam) | {"biases": biases}

        monkeypatch.setattr(decode.WindowDecoder, "_search_arguments", biased)

    return install


def wer(sentences, text):
    return score([Utterance("", " ".join(truth for _, truth in sentences), text, "en")])["wer"]


def test_a_model_that_stops_after_a_sentence_is_heard_to_the_end(
    whisper_tiny, sentences, dictation, damage, tmp_path
):
    def stop(_, logits, tokens):
        if whisper_tiny.tokenizer.decode(tokens).endswith("."):
            logits[whisper_tiny.tokenizer.eos_id] = torch.inf

    damage(stop)
    results = nemo_like.transcribe(whisper_tiny, [write_wav(tmp_path / "a.wav", dictation)], language="en")
    assert wer(sentences, results[0]["pred_text"]) < 10 and not results[0]["truncated"]
    assert results.statistics["num_early_ends"] >= 2
    assert wer(sentences, "".join(whisper_tiny.stream(dictation, RATE, language="en"))) < 10
    timed = whisper_tiny.transcribe(dictation, RATE, language="en", timestamps="word")
    assert timed.text == results[0]["pred_text"] and timed.segments[-1].end > len(dictation) / RATE - 1.5


def test_a_sentence_that_is_skipped_is_put_back(whisper_tiny, sentences, dictation, damage, caplog):
    tokenizer = whisper_tiny.tokenizer
    forced = [*tokenizer.encode(f"{sentences[0][1]} {sentences[2][1]}"), tokenizer.eos_id]

    def skip(hyp, logits, tokens):
        if len(hyp.window.samples) == len(dictation):
            logits[forced[len(tokens)]] = torch.inf

    damage(skip)
    assert wer(sentences, whisper_tiny.transcribe(dictation, RATE, language="en").text) < 10
    stream = whisper_tiny.stream(dictation, RATE, language="en")
    assert wer(sentences, "".join(stream)) > 20 and stream.truncated and "skips speech" in caplog.text


def test_speech_that_gets_no_words_is_flagged(whisper_tiny, sentences, dictation, damage, tmp_path, caplog):
    forced = [*whisper_tiny.tokenizer.encode(sentences[0][1]), whisper_tiny.tokenizer.eos_id]

    def go_deaf(hyp, logits, tokens):
        logits[forced[-1 if hyp.window.start else len(tokens)]] = torch.inf

    damage(go_deaf)
    [result] = nemo_like.transcribe(whisper_tiny, [write_wav(tmp_path / "a.wav", dictation)], language="en")
    assert (result["pred_text"], result["truncated"]) == (sentences[0][1], True)
    assert "the text stops before the speech does" in caplog.text


def test_a_whole_text_is_searched_once_whatever_noise_follows(whisper_tiny, sentences, dictation, tmp_path):
    noise = 0.02 * np.random.default_rng(0).standard_normal(4 * RATE).astype(np.float32)
    clips = [dictation, *(np.concatenate([audio, noise]) for audio, _ in sentences)]
    paths = [write_wav(tmp_path / f"{index}.wav", audio) for index, audio in enumerate(clips)]
    assert nemo_like.transcribe(whisper_tiny, paths, language="en").statistics["num_window_retries"] == 0


def test_chinese_at_a_low_token_limit_keeps_its_characters(test_data):
    rows = read_rows(test_data / "speech/multilingual/transcribe.jsonl", with_text=True)
    audio = np.concatenate([load_audio(row.cut) for row in rows if row.fields["lang"] == "zh"][:5])
    model = nemo_like.load("openai/whisper-tiny", device="cpu")
    whole = model.transcribe(audio, RATE, language="zh")
    model.network.decoder.config = dataclasses.replace(model.network.decoder.config, max_positions=40)
    divided = model.transcribe(audio, RATE, language="zh")
    assert len(split_words(divided.text)) >= 0.9 * len(split_words(whole.text)) > 50


@given(st.lists(st.integers(0, 9), max_size=8))
def test_the_places_kept_are_the_most_that_are_in_order(places):
    kept = hypothesis.longest_non_decreasing(places)
    assert kept == sorted(set(kept)) and [places[i] for i in kept] == sorted(places[i] for i in kept)
    assert not any(list(more) == sorted(more) for more in itertools.combinations(places, len(kept) + 1))
