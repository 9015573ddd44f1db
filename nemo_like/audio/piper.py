"""Speaks with Piper's voices: ONNX files from the Hub, which are run here without the piper-tts package."""

import itertools
import random
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import regex
import torch

from nemo_like.audio.espeak import Phonemizer
from nemo_like.audio.synthesis import Synthesizer
from nemo_like.errors import InputError, first_line, suggest
from nemo_like.files import read_json
from nemo_like.logging import notice, warn

REPOSITORY = "rhasspy/piper-voices"
# Trained on speech in the public domain. Many other voices are not for commercial use.
_ENGLISH = (
    *("en_US-ljspeech-medium", "en_US-john-medium", "en_US-kristin-medium", "en_US-bryce-medium"),
    *("en_US-norman-medium", "en_GB-cori-high"),
)
_NUM_VOICES = 5
# `high` is several times slower, and no better to learn from.
_QUALITIES = ("medium", "low", "high", "x_low")
# A clip's length against the voice's own. People run their words together more than the voices do.
_LENGTH = (0.7, 1.15)
_OTHER_WAYS = "Name voices with data.voices, or register a synthesiser of your own (data.synthesizer)."

# The ways to read each of the letters a, e, i, o and u in an English word that one has only seen written.
_VOWEL_READINGS = ("a æ ɑː eɪ ə ɐ", "ɛ iː eɪ ɪ ə", "ɪ iː aɪ i", "ɒ əʊ ɔː ə", "ʌ uː ʊ ə")
_VOWEL = regex.compile("([ˈˌ]?)(eɪ|aɪ|əʊ|oʊ|aʊ|ɔɪ|[aæɑɐeɛɜəɚiɪᵻoɒɔuʊʌ]ː?)")
_WEAK_VOWELS = ("ə", "ɐ", "i", "æ")


class Piper(Synthesizer):
    """A voice is a name in the Hub's rhasspy/piper-voices, or an .onnx file with its .onnx.json beside it.

    `NAME:3` is the speaker of that number, in a file that has several.
    """

    def __init__(self, language: str, voices: Sequence[str]) -> None:
        self._voices = {name: _Voice(name) for name in voices} or _choose_voices(language)
        super().__init__(language, list(self._voices))
        self._first = self._voices[self.voices[0]]

    @classmethod
    def require_installed(cls) -> None:
        if not all(map(find_spec, ("onnxruntime", "espeakng_loader"))):
            raise InputError("data.text needs a speech synthesiser. Run: pip install 'nemo_like[synthesis]'")

    def speak(self, texts: Sequence[str], voice: str, seed: int) -> Iterator[tuple[np.ndarray, int]]:
        return self._voices[voice].speak(texts, seed)

    def language_of(self, voice: str) -> str:
        return self._voices[voice].language or self.language

    def can_speak(self, text: str) -> bool:
        return super().can_speak(regex.sub(r"\[\[.+?\]\]", "a", text)) and bool(self.phonemes(text))

    def phonemes(self, text: str) -> str:
        return regex.sub(r"[\sˈˌː\p{P}]", "", self._first.phonemize(text))

    def other_reading(self, term: str, generator: random.Random) -> str:
        """With another vowel or another stress. Only English spelling leaves so much to the reader."""
        if self.language != "en":
            return term
        words = self._first.phonemize(term).split()
        place = generator.choices(range(len(words)), [len(word) for word in words])[0]
        words[place] = _misread(words[place], generator)
        return f"[[{' '.join(words)}]]"


def _misread(word: str, generator: random.Random) -> str:
    if not (vowels := list(_VOWEL.finditer(word))):
        return word
    # Readers differ most on the stressed vowel, and least on a weak one in the last syllable.
    weights = [3.0 if one[1] == "ˈ" else 2.0 for one in vowels]
    if vowels[-1][2] in _WEAK_VOWELS and not vowels[-1][1]:
        weights[-1] = 0.3
    [chosen] = generator.choices(vowels, weights)
    (stress, vowel), before, after = chosen.groups(), word[: chosen.start()], word[chosen.end() :]
    if stress != "ˈ" and chosen is not vowels[-1] and generator.random() < 0.7:
        stress, before, after = "ˈ", before.replace("ˈ", ""), after.replace("ˈ", "")
        if vowel not in _WEAK_VOWELS and generator.random() < 0.5:
            return before + stress + vowel + after
    readings = (group for group in map(str.split, _VOWEL_READINGS) if vowel in group)
    others = sorted(set(itertools.chain(*readings)) - {vowel, *_WEAK_VOWELS})
    if stress != "ˈ" and vowel not in _WEAK_VOWELS:
        others += ["ə"] * len(others)
    return before + stress + generator.choice(others or [vowel]) + after


class _Voice:
    """One speaker of one Piper model. Making it downloads the model."""

    def __init__(self, name: str) -> None:
        model, speaker = regex.fullmatch(r"(.*?)(?::(\d+))?", name, regex.S).groups()
        self._name, self._speaker = name, int(speaker or 0)
        self._config = config = read_json(_voice_file(model, ".json"))
        if config.get("phoneme_type", "espeak") != "espeak" or not {"espeak", "phoneme_id_map"} <= set(
            config
        ):
            raise InputError(f"{name} is not a Piper voice that reads espeak-ng's phonemes. Name another.")
        self._num_speakers = config.get("num_speakers", 1)
        if self._speaker >= self._num_speakers:
            raise InputError(f"{model} has no speaker {speaker}. Give 0 to {self._num_speakers - 1}.")
        self.language: str | None = config.get("language", {}).get("family")
        self.phonemize = Phonemizer(config["espeak"]["voice"])
        self._path = _voice_file(model, "")

    def speak(self, texts: Sequence[str], seed: int) -> Iterator[tuple[np.ndarray, int]]:
        session, generator, usual = self._session(seed), random.Random(seed), self._config["inference"]
        ids = self._config["phoneme_id_map"]
        for text in texts:
            # A start mark, a blank after each symbol, and an end mark.
            symbols = "_".join(["^", *(one for one in self.phonemize(text) if one in ids), "$"])
            tokens = [token for symbol in symbols for token in ids[symbol]]
            length = usual["length_scale"] * generator.uniform(*_LENGTH)
            inputs = {
                "input": np.array([tokens], np.int64),
                "input_lengths": np.array([len(tokens)], np.int64),
                "scales": np.array([usual["noise_scale"], length, usual["noise_w"]], np.float32),
            }
            if self._num_speakers > 1:
                inputs["sid"] = np.array([self._speaker], np.int64)
            yield session.run(None, inputs)[0].ravel(), self._config["audio"]["sample_rate"]

    def _session(self, seed: int) -> Any:
        import onnxruntime

        onnxruntime.set_seed(seed)  # The graph's random nodes take it as the session is made.
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        try:
            return onnxruntime.InferenceSession(self._path, options, ["CPUExecutionProvider"])
        except Exception as error:  # Its errors have no class in common.
            raise InputError(
                f"The voice {self._name} did not load ({first_line(error)}). Replace {self._path}."
            ) from error


def _voice_file(model: str, suffix: str) -> Path:
    if model.endswith(".onnx"):
        if not (path := Path(model + suffix).expanduser()).is_file():
            raise InputError(f"The voice's file {path} does not exist. Check data.voices.")
        return path
    if model not in (catalogue := _catalogue()):
        raise InputError(
            f"{REPOSITORY} has no voice {model}.{suggest(model, catalogue)} Give a name such as "
            f"{_ENGLISH[0]}, or an .onnx file."
        )
    return _download(next(file for file in catalogue[model]["files"] if file.endswith(f".onnx{suffix}")))


def _catalogue() -> dict[str, Any]:
    return read_json(_download("voices.json"))


def _download(file: str) -> Path:
    """A file that is in the Hub's cache is used with no network call."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(REPOSITORY, file), str):
        return Path(cached)
    if file.endswith(".onnx"):
        notice(f"Downloading the voice {Path(file).stem} from {REPOSITORY}. Its MODEL_CARD has its licence.")
    try:
        return Path(hf_hub_download(REPOSITORY, file))
    except Exception as error:  # The client raises its own errors and those of its HTTP library.
        raise InputError(
            f"The Hub did not supply {file} of {REPOSITORY} ({first_line(error)}). Check the connection."
        ) from error


def _choose_voices(language: str) -> dict[str, _Voice]:
    voices: dict[str, _Voice] = {}
    failures: dict[str, InputError] = {}
    for name in _candidates(language, _catalogue()):
        if len(voices) == _NUM_VOICES or len(failures) == _NUM_VOICES:
            break
        if (model := name.partition(":")[0]) not in failures:
            try:
                voices[name] = _Voice(name)
            except InputError as error:
                failures[model] = error
    if not voices:
        raise InputError(
            f"No voice for {language} can be used. {next(iter(failures.values()))} {_OTHER_WAYS}"
        )
    for model, failure in failures.items():
        warn(f"the voice {model} is left out. {failure}")
    return voices


def _candidates(language: str, catalogue: dict[str, Any]) -> list[str]:
    """The language's voices in order of preference: a speaker of each model, and then their others."""
    if language == "en":
        return list(_ENGLISH)
    own = [entry for entry in catalogue.values() if entry["language"]["family"] == language]
    if not own:
        known = sorted({entry["language"]["family"] for entry in catalogue.values()})
        raise InputError(f"There is no voice for {language}, only for: {' '.join(known)}. {_OTHER_WAYS}")
    # A person is often there in several qualities, and the test's voice must be nobody else's.
    people: dict[str, dict[str, Any]] = {}
    for entry in sorted(own, key=lambda entry: _QUALITIES.index(entry["quality"])):
        people.setdefault(entry["name"].partition("_")[0], entry)
    return [
        entry["key"] + f":{speaker}" * (entry["num_speakers"] > 1)
        for speaker in range(_NUM_VOICES)
        for entry in people.values()
        if speaker < entry["num_speakers"]
    ]
