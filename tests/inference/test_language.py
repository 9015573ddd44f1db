import itertools

import numpy as np

from nemo_like.inference.inputs import Clip
from nemo_like.inference.options import DecodeOptions
from nemo_like.inference.transcribe import transcribe_clips
from tests.audio.helpers import load
from tests.helpers import RATE, read_jsonl


def test_languages_are_detected_within_one_batch(test_data, whisper_tiny):
    folder = test_data / "speech/multilingual"
    rows = read_jsonl(folder / "transcribe.jsonl")
    longest = {row["lang"]: row for row in sorted(rows, key=lambda row: row["duration"])}
    found = whisper_tiny.transcribe([folder / longest[code]["audio_filepath"] for code in ("de", "ja", "ru")])
    assert [transcript.language for transcript in found] == ["de", "ja", "ru"]


def test_each_part_is_in_its_own_language_also_when_resumed(whisper_tiny, cases):
    audio, steps = load(cases / "english-then-german.opus"), []
    clips, options = [Clip("a", len(audio) / RATE, lambda: audio, {})], DecodeOptions(batch_size=1)
    [result] = transcribe_clips(whisper_tiny, clips, options, on_batch=steps.append)
    assert result.text.startswith("He hoped there would be") and result.language == "de"
    assert "Dieses Fahrrad" in result.text and "Ein Werk von ihr" in result.text
    earlier = {0: steps[0].unfinished[0] | steps[1].unfinished[0]}
    assert transcribe_clips(whisper_tiny, clips, options, resumed=earlier) == [result]


def test_a_change_within_a_window_and_back(whisper_tiny, cases):
    audio = load(cases / "english-then-german.opus")
    english, german = audio[: round(11.2 * RATE)], audio[round(14.3 * RATE) : round(21.9 * RATE)]
    mixed = (np.concatenate([english, german, english[: 10 * RATE]]), RATE)
    result = whisper_tiny.transcribe(mixed, timestamps="segment")
    text, languages = result.text, [segment.language for segment in result.segments]
    assert [language for language, _ in itertools.groupby(languages)] == ["en", "de", "en"]
    assert text.count("He hoped there would be") == 2 and "Dieses Fahrrad" in text
    assert whisper_tiny.transcribe(mixed, language="de").language == "de"


def test_a_strong_accent_is_not_a_change_of_language(whisper_tiny, speech):
    audio = np.concatenate([clip for clip, _ in speech("accent/test.jsonl", slice(30, 52))])
    assert whisper_tiny.transcribe((audio, RATE)) == whisper_tiny.transcribe((audio, RATE), language="en")
