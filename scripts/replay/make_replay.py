"""Speaks sentences/ and writes the general speech that ships with the package, in nemo_like/replay.

Run it with `make replay-corpus`. It needs the espeak-ng program. Piper samples its prosody, so each run gives
slightly different audio, and a run that began with the earlier audio could not be resumed: see
docs/development.md before you commit the result.
"""

import io
import json
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile
import soxr
from huggingface_hub import hf_hub_download
from piper import PiperVoice, SynthesisConfig

from nemo_like.data.augment import Augmentation
from nemo_like.data.config import DataSettings

SENTENCES = Path(__file__).parent / "sentences"
OUT = Path(__file__).parents[2] / "nemo_like" / "replay"
RATE = 16_000
PIPER_VOICES = {
    "ljspeech": "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
    "john": "en/en_US/john/medium/en_US-john-medium.onnx",
    "cori": "en/en_GB/cori/high/en_GB-cori-high.onnx",
}
ESPEAK_VARIANTS = ("m1", "m2", "m3", "m4", "m7", "f1", "f2", "f3", "f4", "f5")
ESPEAK_NAMES = {"zh": "cmn-latn-pinyin", "pt": "pt-br"}
# espeak-ng pronounces these well but sounds robotic, so Piper also says them, with an English accent.
SAID_TWICE = ("de", "es", "fr", "hi", "it", "ja", "ru", "zh")
ROOM_AND_LINE = Augmentation(DataSettings(reverb_share=0.35, telephone_share=0.08))


class Speaker:
    def __init__(self) -> None:
        self.random = np.random.default_rng(0)
        self.voices = {
            name: PiperVoice.load(
                *(hf_hub_download("rhasspy/piper-voices", f) for f in (path, f"{path}.json"))
            )
            for name, path in PIPER_VOICES.items()
        }
        self.accents = {name: voice.config.espeak_voice for name, voice in self.voices.items()}

    def piper(self, text: str, language: str, *, is_varied: bool) -> tuple[np.ndarray, str]:
        name = str(self.random.choice(list(self.voices)))
        voice = self.voices[name]
        voice.config.espeak_voice = (
            self.accents[name] if language == "en" else ESPEAK_NAMES.get(language, language)
        )
        # Played faster or slower, a voice has another pitch and a throat of another size.
        pitch, pace = self.random.uniform([0.84, 0.85], [1.18, 1.2]) if is_varied else (1.0, 1.0)
        chunks = voice.synthesize(text, SynthesisConfig(length_scale=pitch * pace))
        pause = np.zeros(voice.config.sample_rate // 4, np.float32)
        samples = np.concatenate([part for chunk in chunks for part in (chunk.audio_float_array, pause)])
        return soxr.resample(samples, round(voice.config.sample_rate * pitch, -2), RATE), name

    def espeak(self, text: str, language: str, *, is_varied: bool) -> tuple[np.ndarray, str]:
        variant = str(self.random.choice(ESPEAK_VARIANTS)) if is_varied else "m3"
        voice = f"{ESPEAK_NAMES.get(language, language)}+{variant}"
        pace = self.random.integers(135, 175) if is_varied else 145
        command = ["espeak-ng", "-v", voice, "-s", str(pace), "--stdout", text]
        wav = subprocess.run(command, capture_output=True, check=True).stdout
        samples, rate = soundfile.read(io.BytesIO(wav), dtype="float32")
        return soxr.resample(samples, rate, RATE), f"espeak-{variant}"

    def tilted(self, samples: np.ndarray, slope: float) -> np.ndarray:
        """With each octave 6 * `slope` dB louder than the one below, at the same level."""
        hertz = np.fft.rfftfreq(len(samples), 1 / RATE)
        changed = np.fft.irfft(np.fft.rfft(samples) * (hertz + 100) ** slope, len(samples))
        return changed * samples.std() / changed.std()

    def recorded(self, samples: np.ndarray, *, is_varied: bool) -> np.ndarray:
        """As some microphone in some room would have it."""
        samples = np.pad(samples, (self.random.uniform(0.05, 0.7, 2) * RATE).astype(int))
        samples = 0.5 * samples / np.abs(samples).max()
        if is_varied:
            samples = self.tilted(samples, self.random.uniform(-0.4, 0.4))
            samples = ROOM_AND_LINE.apply(samples, self.random, len(samples))
        noise = self.tilted(self.random.standard_normal(len(samples)), self.random.uniform(-1.2, 0))
        samples = samples + noise * samples.std() * 10 ** (
            -self.random.uniform(15 if is_varied else 30, 50) / 20
        )
        return (
            samples / np.abs(samples).max() * 10 ** (self.random.uniform(-22 if is_varied else -9, -2) / 20)
        )


def rows_of(speaker: Speaker, path: Path) -> Iterator[dict[str, object]]:
    language, is_scored = path.name.split(".")[0], ".scored" in path.name
    engines = [speaker.piper] if language == "en" else [speaker.espeak]
    engines += [speaker.piper] * (language in SAID_TWICE and not is_scored)
    for engine in engines:
        for number, text in enumerate(path.read_text(encoding="utf-8").splitlines()):
            samples, voice = engine(text, language, is_varied=not is_scored)
            samples = speaker.recorded(samples, is_varied=not is_scored)
            name = f"audio/{path.stem.replace('.', '-')}-{number:03}-{voice}.opus"
            # This level gives about 20 kbit/s.
            soundfile.write(OUT / name, samples, RATE, "OPUS", format="OGG", compression_level=0.945)
            row = {"audio_filepath": name, "duration": round(len(samples) / RATE, 3), "lang": language}
            yield row | {"text": text} if is_scored else row


def main() -> None:
    speaker = Speaker()
    shutil.rmtree(OUT, ignore_errors=True)
    (OUT / "audio").mkdir(parents=True)
    for manifest, pattern in (("train.jsonl", "??.txt"), ("scored.jsonl", "??.scored.txt")):
        rows = [row for path in sorted(SENTENCES.glob(pattern)) for row in rows_of(speaker, path)]
        lines = "".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in rows)
        (OUT / manifest).write_text(lines, encoding="utf-8")


if __name__ == "__main__":
    main()
