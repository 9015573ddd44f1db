"""Transcribing with Whisper beside CTranslate2, whisper.cpp, sherpa-onnx and transformers, all greedy.

A turn goes from the files to their text, so it includes reading them and making features.
"""

import itertools
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks import peers
from benchmarks.comparison import Comparison, Contender, Row, Setup, Turn, short_name
from benchmarks.peers import SAMPLE_RATE, read_audio, read_rows

_NUM_CLIPS, _NUM_FP32_CLIPS = 61, 16
# The settings that are fastest on the machine of the docs, and their turns. `--all-settings` tries the rest.
_BEST_SETTINGS = {
    "CTranslate2 int8": None,
    "sherpa-onnx int8": 1,
    "sherpa-onnx int8, clip + 10 s": 1,
    "whisper.cpp fp16": 1,
    "whisper.cpp fp16, clip + 10 s": 1,
}

_TRANSFORMERS_SCRIPT = """
import sys, soundfile, transformers
model, path, language = sys.argv[1:]
processor = transformers.WhisperProcessor.from_pretrained(model)
network = transformers.WhisperForConditionalGeneration.from_pretrained(model)
features = processor(soundfile.read(path)[0], sampling_rate=16000, return_tensors="pt").input_features
print(processor.batch_decode(network.generate(features, language=language), skip_special_tokens=True)[0])
"""


def set_up(
    model: str, exports: dict[str, list[Any]], data: str, manifest: str, num_clips: int
) -> Callable[[], None]:
    """Converts the weights, and saves evenly spaced clips as 16 kHz FLAC that all can read, longest first.

    `exports` has the arguments of `peers.convert` for each folder.
    """
    import soundfile

    import nemo_like
    from nemo_like.data.cuts import text_of
    from nemo_like.inference.inputs import clip_of, input_rows
    from nemo_like.inference.options import DecodeOptions

    loaded = nemo_like.load(model, device="cpu")
    for converted, arguments in exports.items():
        peers.convert(loaded, Path(converted), *arguments)
    (folder := Path(manifest).with_suffix("")).mkdir(parents=True, exist_ok=True)
    lines = []
    with input_rows([data], with_text=True) as rows:
        usable = [row for row in rows if row.cut is not None and not row.problem]
        if num_clips:
            usable = [row for row in usable if row.cut.duration <= loaded.max_seconds]
            usable = usable[:: max(len(usable) // num_clips, 1)][:num_clips]
        if not usable:
            raise ValueError(f"{data} has no clip that can be read and fits into one window.")
        for index, row in enumerate(sorted(usable, key=lambda row: -row.cut.duration)):
            clip = clip_of(row, DecodeOptions(), {})
            soundfile.write(path := folder / f"{index}.flac", clip.load(), SAMPLE_RATE)
            language = clip.slots.get("source_lang") or "en"
            fields = {"audio_filepath": str(path), "duration": clip.duration, "lang": language}
            lines.append(json.dumps(fields | {"text": text_of(row.cut)}) + "\n")
    Path(manifest).write_text("".join(lines))
    return lambda: None


def ours(model: str, manifest: str, window: str | None = None, precision: str = "auto") -> Callable[[], Turn]:
    import nemo_like
    from nemo_like.cli.allocator import keep_freed_memory
    from nemo_like.inference.prepare import choose_precision

    keep_freed_memory()
    loaded = nemo_like.load(model, device="cpu")
    loaded.transcribe(
        read_audio(read_rows(manifest)[-1])[: 10 * SAMPLE_RATE], SAMPLE_RATE, precision=precision
    )

    def take_turn() -> Turn:
        results = nemo_like.transcribe(loaded, manifest, quiet=True, window=window, precision=precision)
        note = (f"{len(results)} clips, " if len(results) > 1 else "") + choose_precision(loaded, precision)
        return Turn(texts=[result["pred_text"] for result in results], note=note)

    return take_turn


def command(model: str, manifest: str, is_ours: bool) -> Callable[[], Turn]:
    [row] = read_rows(manifest)
    path, language = row["audio_filepath"], row["lang"]
    if is_ours:
        words = ["-m", "nemo_like", "transcribe", model, path, "--language", language]
    else:
        words = ["-c", _TRANSFORMERS_SCRIPT, model, path, language]
    # Otherwise transformers asks the Hub about every file, and the network is timed.
    environment = os.environ | ({} if is_ours else {"HF_HUB_OFFLINE": "1"})

    def take_turn() -> Turn:
        return Turn(texts=[subprocess.check_output([sys.executable, *words], env=environment, text=True)])

    return take_turn


class _Suite:
    """One model's comparisons."""

    def __init__(self, model: str, setup: Setup) -> None:
        self._model, self._name, self._setup = model, short_name(model), setup
        self._data = setup.data or setup.speech / "librispeech/dev.jsonl"
        self._work = f"Transcribing {setup.data_label or 'librispeech/dev.jsonl'}, {self._name}"
        self._exports: dict[str, tuple[Any, ...]] = {}

    def comparisons(self) -> list[Comparison]:
        long = [] if self._setup.speech is None else [self._long()]
        return [self._clips(), self._fp32(), *long, self._command()]

    def _ours(self, **arguments: Any) -> Contender:
        return Contender(ours, {"model": self._model, **arguments})

    def _peer(self, prepare: Callable[..., Any], export: tuple[Any, ...], **arguments: Any) -> Contender:
        folder = str(self._setup.work / "-".join(str(part) for part in (self._name, *export) if part))
        self._exports[folder] = export
        return Contender(prepare, {"converted": folder, **arguments})

    def _comparison(
        self, kind: str, data: Path, num_clips: int, contenders: dict[str, Contender], rows: list[Row]
    ) -> Comparison:
        manifest = self._setup.work / f"transcription-{kind}.jsonl"
        folders = [one.arguments["converted"] for one in contenders.values() if "converted" in one.arguments]
        exports = {folder: self._exports[folder] for folder in folders}
        before = {"model": self._model, "exports": exports, "data": data, "num_clips": num_clips}
        return Comparison(
            f"transcription/{'own-' if self._setup.data else ''}{kind}/{self._name}",
            {
                key: replace(one, arguments={**one.arguments, "manifest": manifest})
                for key, one in contenders.items()
            },
            rows,
            references=lambda: [row["text"] for row in read_rows(manifest)],
            language=None if self._setup.data else "en",
            before=Contender(set_up, before | {"manifest": manifest}),
        )

    def _settings(self) -> Iterator[tuple[str, Contender]]:
        """Every way of running the three runtimes that might be the fastest."""
        build = self._setup.work / "whisper.cpp"
        for is_spread in (True, False):
            shared = "" if is_spread else ", threads shared"
            yield (
                f"CTranslate2 int8{shared}",
                self._peer(peers.ctranslate2_clips, ("ctranslate2",), is_spread=is_spread),
            )
            for padding in (None, 10, 3):
                window = "" if padding is None else f", clip + {padding} s"
                for quantize, flash in itertools.product((None, "q8_0", "q5_0"), (True, False)):
                    name = (
                        f"whisper.cpp {quantize or 'fp16'}{window}{'' if flash else ', no flash attention'}"
                    )
                    call = {"is_spread": is_spread, "build": build, "flash": flash, "padding": padding}
                    yield (
                        name + shared,
                        self._peer(peers.whisper_cpp_clips, ("whisper.cpp", quantize), **call),
                    )
                for quantize in (None, "int8", "dynamic-int8"):
                    name = f"sherpa-onnx {quantize or 'fp32'}{window}"
                    export = ("onnx", quantize, padding)
                    yield name + shared, self._peer(peers.sherpa_clips, export, is_spread=is_spread)

    def _clips(self) -> Comparison:
        theirs = {
            name: replace(peer, max_turns=_BEST_SETTINGS.get(name, 1))
            for name, peer in self._settings()
            if name in _BEST_SETTINGS or self._setup.all_settings
        }
        contenders = {"nemo_like": self._ours(), **theirs, "sampled": self._ours(window="sampled")}
        rows = [
            Row(self._work, "nemo_like", [name for name in theirs if name.startswith(runtime)], 1.5)
            for runtime in ("CTranslate2", "sherpa-onnx", "whisper.cpp")
        ]
        rows.append(Row(f"{self._work}, `--window sampled`", "sampled", list(theirs), 1.5))
        if self._setup.short_window and self._name == "whisper-tiny":
            contenders["short_window"] = self._ours(model=self._setup.short_window)
            rows.append(Row(f"{self._work} after `short_window`", "short_window", list(theirs), 3))
        return self._comparison("clips", self._data, self._setup.scaled(_NUM_CLIPS), contenders, rows)

    def _fp32(self) -> Comparison:
        count, peer = self._setup.scaled(_NUM_FP32_CLIPS), "transformers fp32"
        theirs = Contender(peers.transformers_clips, {"model": self._model})
        rows = [Row(self._work, "nemo_like", [peer], 1)]
        contenders = {"nemo_like": self._ours(precision="fp32"), peer: theirs}
        return self._comparison("fp32", self._data, count, contenders, rows)

    def _long(self) -> Comparison:
        theirs = {
            f"faster-whisper int8, batches of {size}": self._peer(
                peers.faster_whisper_long, ("ctranslate2",), size=size
            )
            for size in (4, 16)
        }
        rows = [
            Row(f"Transcribing the long chapter, {self._name}", "nemo_like", list(theirs), 1.2, fp32="fp32")
        ]
        stock = {"nemo_like": self._ours(), "fp32": replace(self._ours(precision="fp32"), max_turns=1)}
        return self._comparison("long", self._setup.speech / "long/chapter.jsonl", 0, stock | theirs, rows)

    def _command(self) -> Comparison:
        peer = "a transformers script"
        contenders = {
            key: Contender(command, {"model": self._model, "is_ours": key != peer})
            for key in ("nemo_like", peer)
        }
        rows = [Row(f"From the command to the text of one clip, {self._name}", "nemo_like", [peer], 1)]
        return self._comparison("command", self._data, 1, contenders, rows)


def comparisons(setup: Setup) -> list[Comparison]:
    if not setup.short_window:
        print("The short_window row is left out. Give its model as SHORT_WINDOW=RUN.", file=sys.stderr)
    return [comparison for model in setup.models for comparison in _Suite(model, setup).comparisons()]
