"""Speaks train.txt and test.txt with Piper voices, and writes the demo's audio and manifests.

Run it with `make demo-corpus`. Piper samples its prosody, so each run gives slightly different audio.
"""

import json
import re
from pathlib import Path

import numpy as np
import soundfile
import soxr
from huggingface_hub import hf_hub_download
from piper import PiperVoice

HERE = Path(__file__).parent
RATE = 16_000
VOICES = {
    "ljspeech": "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
    "john": "en/en_US/john/medium/en_US-john-medium.onnx",
    "cori": "en/en_GB/cori/high/en_GB-cori-high.onnx",
}
VOICES_PER_SENTENCE = 2
# What a clinician says for what is written.
SPOKEN = {r"(\d+)/(\d+)": r"\1 over \2", "NSTEMI": "en stemmy", "eGFR": "E G F R", "TAVI": "tavvy"}


def load_voice(path: str) -> PiperVoice:
    model, config = (hf_hub_download("rhasspy/piper-voices", name) for name in (path, f"{path}.json"))
    return PiperVoice.load(model, config)


def speak(voice: PiperVoice, text: str) -> np.ndarray:
    for written, spoken in SPOKEN.items():
        text = re.sub(written, spoken, text)
    samples = np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(text)])
    return 0.7 * soxr.resample(samples, voice.config.sample_rate, RATE)


def main() -> None:
    voices = {name: load_voice(path) for name, path in VOICES.items()}
    names = list(voices)
    (HERE / "audio").mkdir(exist_ok=True)
    for split in ("train", "test"):
        rows = []
        for number, text in enumerate((HERE / f"{split}.txt").read_text(encoding="utf-8").splitlines()):
            for turn in range(VOICES_PER_SENTENCE):
                speaker = names[(number + turn) % len(names)]
                samples = speak(voices[speaker], text)
                path = f"audio/{split}-{number:02}-{speaker}.opus"
                # This level gives about 16 kbit/s, which keeps the corpus under 2 MB.
                soundfile.write(HERE / path, samples, RATE, "OPUS", format="OGG", compression_level=0.96)
                duration = round(len(samples) / RATE, 3)
                rows.append(
                    {
                        "audio_filepath": path,
                        "duration": duration,
                        "text": text,
                        "lang": "en",
                        "speaker": speaker,
                    }
                )
        (HERE / f"{split}.jsonl").write_text(
            "".join(f"{json.dumps(row)}\n" for row in rows), encoding="utf-8"
        )


if __name__ == "__main__":
    main()
