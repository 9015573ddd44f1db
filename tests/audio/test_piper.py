import json
import random
import shutil

import numpy as np
import pytest
from rapidfuzz.distance import Levenshtein

from nemo_like.audio import piper
from nemo_like.audio.espeak import Phonemizer
from nemo_like.audio.piper import Piper
from nemo_like.errors import InputError

VOICE = "en_US-john-medium"


@pytest.fixture(scope="module")
def english():
    return Piper("en", [VOICE])


def test_a_voice_is_understood_and_a_seed_fixes_its_samples(english, whisper_tiny):
    def say(seed):
        return next(english.speak(["The [[kˈat]] is on the table."], VOICE, seed))

    (samples, rate), (again, _), (other, _) = say(0), say(0), say(1)
    assert np.array_equal(samples, again) and not np.array_equal(samples, other)
    assert "cat is on the table" in whisper_tiny.transcribe(samples, rate, language="en").text


def test_phonemes_keep_the_pauses_but_not_the_dot_of_a_title():
    assert Phonemizer("en")("Dr. Dobryna, go!") == "dˈɒktə dəbɹˈiːnə, ɡˈəʊ!"


def test_an_accent_is_dropped_only_where_the_word_would_be_spelt_out():
    english, german = Phonemizer("en"), Phonemizer("de")
    assert english("Nguyễn") == english("Nguyen")
    assert german("schön") != german("schon") and english("go") == "ɡˈəʊ"


def test_what_a_voice_can_speak(english):
    assert all(map(english.can_speak, ["Dobryna", "TNF-α", "C++", "5", "Zoë", "[[ʃɪvˈɔːn]]"]))
    assert not any(map(english.can_speak, ["東京", "Москва", "???", "😀", "New 東京"]))


def test_other_readings_differ_a_little(english):
    generator, usual = random.Random(0), english.phonemes("metformin")
    readings = {english.phonemes(english.other_reading("metformin", generator)) for _ in range(30)}
    assert len(readings) > 4 and max(Levenshtein.distance(usual, own) for own in readings) <= 4


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A Hub whose German voices are empty files, and which does not supply karl."""

    def entry(name, quality, num_speakers=1):
        key = f"de_DE-{name}-{quality}"
        config = {"espeak": {"voice": "de"}, "phoneme_id_map": {}, "num_speakers": num_speakers}
        (tmp_path / f"{key}.onnx.json").write_text(json.dumps(config | {"language": {"family": "de"}}))
        (tmp_path / f"{key}.onnx").touch()
        described = {"key": key, "name": name, "quality": quality, "num_speakers": num_speakers}
        return key, described | {"language": {"family": "de"}, "files": [f"{key}.onnx", f"{key}.onnx.json"]}

    def download(file):
        if "karl" in file:
            raise InputError("The Hub did not supply it.")
        return tmp_path / file

    voices = [entry("eva", "high"), entry("eva", "medium"), entry("karl", "low"), entry("choir", "low", 9)]
    (tmp_path / "voices.json").write_text(json.dumps(dict(voices)))
    monkeypatch.setattr(piper, "_download", download)
    return tmp_path


def test_voices_are_chosen_by_language_and_are_different_people(hub, caplog):
    assert Piper("de", []).voices == ["de_DE-eva-medium", *(f"de_DE-choir-low:{n}" for n in range(4))]
    assert "the voice de_DE-karl-low is left out" in caplog.text


@pytest.mark.parametrize(
    ("language", "voices", "message"),
    [
        ("tw", [], r"no voice for tw, only for: de\. Name voices with data.voices, or register"),
        ("de", ["de_DE-eva-medum"], "has no voice de_DE-eva-medum.*de_DE-eva-medium"),
        ("de", ["de_DE-choir-low:9"], "has no speaker 9. Give 0 to 8"),
        ("de", ["mine.onnx"], "mine.onnx.json does not exist"),
    ],
)
def test_a_voice_that_is_not_there_is_named(language, voices, message, hub):
    with pytest.raises(InputError, match=message):
        Piper(language, voices)


def test_a_damaged_voice_of_ones_own_is_named(hub):
    shutil.copy(hub / "de_DE-eva-high.onnx.json", hub / "mine.onnx.json")
    (hub / "mine.onnx").write_text("cut off")
    own = Piper("de", [voice := str(hub / "mine.onnx")])
    assert own.language_of(voice) == "de"
    with pytest.raises(InputError, match=r"mine\.onnx did not load"):
        next(own.speak(["Ja."], voice, 0))
