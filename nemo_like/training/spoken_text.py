"""`data.text`: has a synthesiser speak the user's text, and gives the run manifests of that speech.

The clips are made in the cache, a few at a time, so that a killed command loses little. A run then keeps its
own copy, since another machine or release would not speak the same samples.
"""

import dataclasses
import json
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import chardet
import numpy as np
import regex
import soundfile
import soxr

from nemo_like.audio import SAMPLE_RATE
from nemo_like.audio.synthesis import Synthesizer
from nemo_like.data.augment import Augmentation
from nemo_like.data.cache import cached_folder, digest_of
from nemo_like.data.config import DataSettings
from nemo_like.data.cuts import WHERE_FIELD, slots_of, with_fields
from nemo_like.data.index import RowIndex
from nemo_like.data.loading import load_each
from nemo_like.errors import InputError
from nemo_like.files import read_json, require_version, staged_folder, to_json, write_json, write_lines
from nemo_like.inference.language import detect_languages
from nemo_like.logging import Progress, counted, notice, warn
from nemo_like.model import Model
from nemo_like.parallel import chunked
from nemo_like.registry import SYNTHESIZERS
from nemo_like.text.glossary import SLOT, Glossary, read_glossary
from nemo_like.text.languages import guess_language, resolve_language
from nemo_like.text.metrics import Utterance
from nemo_like.text.normalizers import has_case_or_punctuation
from nemo_like.training.build_model import default_language
from nemo_like.training.config import Settings
from nemo_like.training.corpora import SyntheticSpeech
from nemo_like.training.script import (
    PARTS,
    Line,
    Script,
    shipped_carriers,
    vocabulary_words,
    with_headings_as_sentences,
    write_script,
)

FORMAT_VERSION = 1
DESCRIPTION_FILE = "speech.json"
# The defaults of a run that has no recordings. An encoder would learn only what synthetic voices sound like.
# Those are mastered long before real ones, so validating on them often would pick too early a step.
TEXT_ONLY_DEFAULTS: dict[str, Any] = {
    "model.freeze": ["encoder"],
    "data.replay_ratio": 0.8,
    "optim.target_steps": 120,
    "trainer.val_check_interval": 1_000,
}

_VAL_ROW = "the spoken data.text, validation row "
_CLIPS_PER_FOLDER = 150
_MAX_SENTENCE_CHARS = 400
_NUM_NAMED, _NUM_SHOWN, _NUM_ROWS_SAMPLED = 10, 4, 12
# To tell a language: the most text that is looked at, and what outweighs any list of terms.
_LANGUAGE_SAMPLE_CHARS, _ENOUGH_CHARS = 2_000, 200
_NOT_LATIN = regex.compile(r"((?!\p{Latin})\p{L}\p{M}*){2}")
# Played faster or slower, a voice has another pitch and a throat of another size.
_SPEED = (0.86, 1.16)
_SILENCE_SECONDS, _PEAK_DB, _NOISE_BELOW_DB = (0.05, 0.4), (-22, -2), (12, 45)
# In powers of the frequency: the slopes of a microphone's response, and of the noise.
_VOICE_SLOPE, _NOISE_SLOPE = (-0.4, 0.4), (-1.2, 0.0)
_ROOM_AND_LINE = Augmentation(DataSettings(reverb_share=0.3, telephone_share=0.08))


class SpokenText:
    """A folder with a manifest for each of `PARTS`, and a description of what was spoken."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.description = folder, read_json(folder / DESCRIPTION_FILE)
        require_version(self.description, FORMAT_VERSION, folder / DESCRIPTION_FILE)
        self.language: str = self.description["language"]

    def manifest(self, part: str) -> Path:
        return self.folder / f"{part}.jsonl"

    def open(self, weight: float | None) -> SyntheticSpeech:
        """A checkpoint knows validation rows by name, so theirs is the same in the cache and in a run."""
        train = {"path": str(self.manifest("train")), "name": "data.text", "weight": weight}
        val = RowIndex.open("data.val", {"path": str(self.manifest("val")), "name": "synthetic"}, None)
        rows = []
        for number, row in enumerate(val, start=1):
            cut = row.cut and with_fields(row.cut, **{WHERE_FIELD: f"{_VAL_ROW}{number}"})
            rows.append(dataclasses.replace(row, where=f"{_VAL_ROW}{number}", cut=cut))
        renamed = RowIndex("data.val", [val.sources[0].with_rows(rows, "renamed")])
        return SyntheticSpeech(RowIndex.open("data.train", train, None), renamed)

    def keep(self, folder: Path) -> None:
        """Copies the clips and their manifests into a run's folder."""
        if folder.resolve() == self.folder.resolve():
            return
        with staged_folder(folder) as staging:
            for manifest in map(self.manifest, PARTS):
                rows = [*map(json.loads, manifest.read_bytes().splitlines())]
                for row in rows:
                    clip = self.folder / row["audio_filepath"]
                    row["audio_filepath"] = shutil.copyfile(clip, staging / clip.name).name
                write_lines(staging / manifest.name, map(to_json, rows))
            write_json(staging / DESCRIPTION_FILE, self.description)


def real_only(utterances: Sequence[Utterance]) -> list[Utterance]:
    """A validation's utterances, without those of `data.text`."""
    return [one for one in utterances if not one.where.startswith(_VAL_ROW)]


class _Clip(NamedTuple):
    file: str
    line: Line


class TextToSpeak:
    """The text of `data.text`. Making it reads the file, and checks all that needs no model."""

    def __init__(self, settings: Settings) -> None:
        if settings.model.pretrained is None:
            raise InputError("data.text adds terms to a model that knows speech. Set model.pretrained.")
        self._settings, self._path = settings, Path(str(settings.data.text)).expanduser()
        self._glossary = read_glossary(self._path, settings.seed)
        try:
            self._kind = SYNTHESIZERS.find(settings.data.synthesizer)
        except InputError as error:
            raise InputError(f"data.synthesizer: {error}") from None
        self._kind.require_installed()
        glossary, data = self._glossary, settings.data
        texts = [[entry[:2] for entry in own] for own in (glossary.terms, glossary.sentences)]
        self._digest = digest_of([texts, glossary.carriers, data.synthesizer, list(data.voices)])

    def is_spoken_in(self, spoken: SpokenText) -> bool:
        return spoken.description["digest"] == self._digest

    def speak(self, model: Model, recordings: RowIndex | None) -> SpokenText:
        """`recordings` are those of `data.train`."""
        synthesizer = self._make_synthesizer(model, recordings)
        language = synthesizer.language

        def count_tokens(word: str) -> int:
            return len(model.tokenizer.encode(word, language))

        glossary = _speakable(with_headings_as_sentences(self._glossary, count_tokens), synthesizer)
        self._announce(glossary, synthesizer)
        script = write_script(
            glossary, synthesizer, vocabulary_words(model), count_tokens, self._settings.seed
        )
        description = {
            "format_version": FORMAT_VERSION,
            "digest": self._digest,
            "language": language,
            "voices": _voices_of("train", synthesizer.voices),
            "test_voice": synthesizer.voices[-1],
            "terms": script.terms,
            "are_terms_listed": glossary.has_list,
        }
        rows = self._record(script, synthesizer)

        def write(folder: Path) -> None:
            for part in PARTS:
                write_lines(folder / f"{part}.jsonl", map(to_json, rows[part]))
            write_json(folder / DESCRIPTION_FILE, description)

        return SpokenText(cached_folder(["spoken text", description, rows], write))

    def _make_synthesizer(self, model: Model, recordings: RowIndex | None) -> Synthesizer:
        if given := default_language(self._settings):
            language = resolve_language(given, model.prompt.languages, "data.language")
        else:
            language = self._unnamed_language(model, recordings)
        synthesizer = self._kind(language, [*map(str, self._settings.data.voices)])
        for voice in synthesizer.voices:
            if (own := synthesizer.language_of(voice)) == language:
                continue
            # A neighbour's voice may be the best that a language has, but it must be meant.
            if not given:
                raise InputError(f"The voice {voice} speaks {own}, not {language}. Set data.language.")
            warn(f"the voice {voice} speaks {own}, and will read {language} by the rules of {own}.")
        return synthesizer

    def _unnamed_language(self, model: Model, recordings: RowIndex | None) -> str:
        found = None if recordings is None else _main_language(recordings, model)
        if (found := found or _text_language(self._glossary, model.prompt.default_language)) is None:
            raise InputError(f"The language of {self._path} is not clear. Set data.language.")
        notice(f"data.text is taken to be in the language {found}. Set data.language if that is wrong.")
        return resolve_language(found, model.prompt.languages, f"The language of {self._path}")

    def _announce(self, glossary: Glossary, synthesizer: Synthesizer) -> None:
        *others, last = synthesizer.voices
        first = "; ".join(" = ".join(dict.fromkeys(term[:2])) for term in glossary.terms[:_NUM_SHOWN])
        first = first and f" ({first}{'; ...' * (len(glossary.terms) > _NUM_SHOWN)})"
        notice(
            f"data.text has {counted(len(glossary.terms), 'term')}{first} and "
            f"{counted(len(glossary.sentences), 'sentence')}. They are spoken by "
            + (f"{', '.join(others)}, and for the test by {last}." if others else f"{last}.")
        )
        if glossary.terms and not glossary.carriers and not shipped_carriers(synthesizer.language):
            warn(
                f"there are no carrier sentences in {synthesizer.language}, so terms are spoken in lists. "
                f"Add 30 or more varied sentences to {self._path}, each with {SLOT} where a term may stand."
            )

    def _record(self, script: Script, synthesizer: Synthesizer) -> dict[str, list[dict[str, Any]]]:
        """Speaks whatever the cache lacks, and returns each manifest's rows."""
        rows: dict[str, list[dict[str, Any]]] = {part: [] for part in PARTS}
        with Progress("Speaking data.text", sum(map(len, script.lines.values()))) as progress:
            for part, voice, clips in _takes(script, synthesizer.voices):
                key = ["speech", FORMAT_VERSION, self._settings.data.synthesizer, synthesizer.language]
                key += [voice, clips, self._settings.seed]
                seed = int(digest_of(key)[:7], 16)
                folder = cached_folder(key, partial(_speak, synthesizer, voice, clips, seed))
                for file, line in clips:
                    rows[part].append(
                        {
                            "audio_filepath": str(folder.absolute() / file),
                            "duration": soundfile.info(folder / file).duration,
                            "text": line.written,
                            "lang": synthesizer.language,
                            "speaker": voice,
                            # A row that says so is never restyled.
                            "pnc": has_case_or_punctuation(line.written),
                            "spoken_as": line.spoken,
                        }
                    )
                progress.advance(len(clips))
        return rows


def _speakable(glossary: Glossary, synthesizer: Synthesizer) -> Glossary:
    """Refuses the terms that the voices cannot say, and leaves out such sentences."""
    language = synthesizer.language
    if mute := [term for term in glossary.terms if not synthesizer.can_speak(term.spoken)]:
        named = "; ".join(f"{term.spoken!r} ({term.where})" for term in mute[:_NUM_NAMED])
        more = f"; and {len(mute) - _NUM_NAMED:,} more" * (len(mute) > _NUM_NAMED)
        raise InputError(
            f"The voices for {language} cannot speak {named}{more}. Respell each as it sounds, as in "
            "'東京 = Tokyo', or remove it. If the text is in another language, set data.language."
        )
    is_said = {
        one: len(one.spoken) <= _MAX_SENTENCE_CHARS and synthesizer.can_speak(one.spoken)
        for one in glossary.sentences
    }
    sentences, mute = ([one for one in is_said if is_said[one] == wanted] for wanted in (True, False))
    if mute:
        fault = (
            f"voices for {language} cannot speak {counted(len(mute), 'sentence')}, first "
            f"{mute[0].written[:60]!r} ({mute[0].where}). Respell their foreign words on lines of their "
            "own, as in '東京 = Tokyo', or set data.language."
        )
        if len(mute) > len(sentences) + len(glossary.terms):
            raise InputError(f"The {fault}")
        warn(f"the {fault} They are left out.")
    carriers = [one for one in glossary.carriers if synthesizer.can_speak(one.replace(SLOT, ""))]
    return dataclasses.replace(glossary, sentences=sentences, carriers=carriers)


def _voices_of(part: str, voices: Sequence[str]) -> Sequence[str]:
    return voices[:-1] or voices if part == "train" else voices[-1:]


def _takes(script: Script, voices: Sequence[str]) -> Iterator[tuple[str, str, list[_Clip]]]:
    """The clips that are spoken and cached together, with their part and their voice."""
    for part, lines in script.lines.items():
        clips = [_Clip(f"{part}-{number:05}.flac", line) for number, line in enumerate(lines)]
        for place, voice in enumerate(own := _voices_of(part, voices)):
            yield from (
                (part, voice, [*take]) for take in chunked(clips[place :: len(own)], _CLIPS_PER_FOLDER)
            )


def _speak(synthesizer: Synthesizer, voice: str, clips: Sequence[_Clip], seed: int, folder: Path) -> None:
    generator = np.random.default_rng(seed)
    speech = synthesizer.speak([clip.line.spoken for clip in clips], voice, seed)
    for clip, (samples, rate) in zip(clips, speech, strict=True):
        samples = np.asarray(samples, np.float32).ravel()
        if not samples.any() or not np.isfinite(samples).all():
            raise InputError(f"The voice {voice} made no sound for {clip.line.spoken!r}. Check data.voices.")
        soundfile.write(folder / clip.file, _as_recorded(samples, rate, generator), SAMPLE_RATE)


def _as_recorded(samples: np.ndarray, rate: int, generator: np.random.Generator) -> np.ndarray:
    """As some other person might sound, in some room and through some microphone."""
    samples = soxr.resample(samples, round(rate * generator.uniform(*_SPEED), -2), SAMPLE_RATE)
    samples = np.pad(samples, (generator.uniform(*_SILENCE_SECONDS, 2) * SAMPLE_RATE).astype(int))
    samples = _ROOM_AND_LINE.apply(0.1 * _sloped(samples, generator.uniform(*_VOICE_SLOPE)), generator, 0)
    noise = _sloped(generator.standard_normal(len(samples)), generator.uniform(*_NOISE_SLOPE))
    samples = samples / samples.std() + noise * 10 ** (-generator.uniform(*_NOISE_BELOW_DB) / 20)
    return samples / np.abs(samples).max() * 10 ** (generator.uniform(*_PEAK_DB) / 20)


def _sloped(samples: np.ndarray, slope: float) -> np.ndarray:
    """With each octave 6 * `slope` dB above the one below, and a standard deviation of 1."""
    size = 1 << len(samples).bit_length()
    gains = (np.fft.rfftfreq(size, 1 / SAMPLE_RATE) + 100) ** slope
    changed = np.fft.irfft(np.fft.rfft(samples, size) * gains)[: len(samples)]
    return changed / changed.std()


def _main_language(recordings: RowIndex, model: Model) -> str | None:
    """What most of an even sample of the rows say that they are in, or else what the model hears."""
    places = np.unique(np.linspace(0, len(recordings) - 1, _NUM_ROWS_SAMPLED).astype(int)).tolist()
    cuts = [cut for place in places if (cut := recordings[place].cut) is not None]
    languages = [str(named) for cut in cuts if (named := slots_of(cut)["source_lang"])]
    if not languages and model.prompt.language_probe is not None and not model.prompt.default_language:
        most = model.network.encoder.max_samples
        audio = [samples[:most] for samples in load_each(cuts) if isinstance(samples, np.ndarray)]
        languages = detect_languages(model, audio) if audio else []
    return Counter(languages).most_common(1)[0][0] if languages else None


def _text_language(glossary: Glossary, models_own: str | None) -> str | None:
    """Names and jargon show no language but by their script, so they are in the model's, or in English."""
    sentences = [entry.written for entry in glossary.sentences] + glossary.carriers
    if sum(map(len, sentences)) > min(sum(len(term.written) for term in glossary.terms), _ENOUGH_CHARS):
        text = " ".join(sentences)[:_LANGUAGE_SAMPLE_CHARS]
        guess, second = guess_language(text), chardet.detect(text.encode())["language"]
        # Either alone takes a language for its neighbour too often.
        return guess if guess == second or (guess == "en" and text.isascii()) else None
    guesses = [guess_language(term.spoken) for term in glossary.terms if _NOT_LATIN.search(term.spoken)]
    if models_own is None and 2 * len(guesses) > len(glossary.terms):
        return Counter(guesses).most_common(1)[0][0]
    return models_own or "en"
