"""Transcribing with Whisper beside CTranslate2, faster-whisper and transformers, all greedy.

A turn goes from the files to their text, so it includes reading them and making features.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

from benchmarks.comparison import Comparison, Contender, Row, Setup, Turn, short_name

_NUM_CLIPS, _BATCH_SIZE, _SAMPLE_RATE = 61, 16, 16_000

_TRANSFORMERS_SCRIPT = """
import sys, soundfile, transformers
model, path, language = sys.argv[1:]
processor = transformers.WhisperProcessor.from_pretrained(model)
network = transformers.WhisperForConditionalGeneration.from_pretrained(model)
features = processor(soundfile.read(path)[0], sampling_rate=16000, return_tensors="pt").input_features
print(processor.batch_decode(network.generate(features, language=language), skip_special_tokens=True)[0])
"""


def _rows(manifest: str | Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(manifest).read_text().splitlines()]


def _read(row: dict[str, Any]) -> Any:
    import soundfile

    return soundfile.read(row["audio_filepath"], dtype="float32")[0]


def _batched(
    manifest: str, texts_of: Callable[[list[dict[str, Any]]], list[str]], size: int, each: Callable = map
) -> Callable[[], Turn]:
    """Warms up, and returns a turn that gives `texts_of` the rows in batches."""
    rows = _rows(manifest)
    texts_of(rows[-1:])
    batches = [rows[start : start + size] for start in range(0, len(rows), size)]
    return lambda: Turn(texts=[text for texts in each(texts_of, batches) for text in texts])


def set_up(model: str, converted: str, data: str, manifest: str, num_clips: int) -> Callable[[], None]:
    """Converts the weights, and saves evenly spaced clips as 16 kHz FLAC that all can read, longest first."""
    import shutil

    import soundfile

    import nemo_like
    from nemo_like.data.cuts import text_of
    from nemo_like.inference.inputs import clip_of, input_rows
    from nemo_like.inference.options import DecodeOptions

    loaded = nemo_like.load(model, device="cpu")
    shutil.rmtree(converted, ignore_errors=True)
    nemo_like.export(loaded, converted, to="ctranslate2", check=False)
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
            soundfile.write(path := folder / f"{index}.flac", clip.load(), _SAMPLE_RATE)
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
    loaded.transcribe(_read(_rows(manifest)[-1])[: 10 * _SAMPLE_RATE], _SAMPLE_RATE)

    def take_turn() -> Turn:
        results = nemo_like.transcribe(loaded, manifest, quiet=True, window=window, precision=precision)
        return Turn(
            texts=[result["pred_text"] for result in results], note=choose_precision(loaded, precision)
        )

    return take_turn


def _faster_whisper(converted: str, is_spread: bool = False) -> tuple[Any, int]:
    """Its threads either share each batch, or are spread over batches of their own."""
    sys.modules["torch"] = sys.modules["transformers"] = None  # It would import them, and need neither.
    import faster_whisper

    del sys.modules["torch"], sys.modules["transformers"]
    num_threads = int(os.environ["OMP_NUM_THREADS"])
    threads, workers = (1, num_threads) if is_spread else (num_threads, 1)
    options = {"compute_type": "int8", "cpu_threads": threads, "num_workers": workers}
    return faster_whisper.WhisperModel(converted, "cpu", **options), workers


def ctranslate2_clips(converted: str, manifest: str, is_spread: bool) -> Callable[[], Turn]:
    from concurrent.futures import ThreadPoolExecutor

    import numpy as np

    whisper, num_workers = _faster_whisper(converted, is_spread)
    from ctranslate2 import StorageView
    from faster_whisper.audio import pad_or_trim
    from faster_whisper.tokenizer import Tokenizer

    def texts_of(rows: list[dict[str, Any]]) -> list[str]:
        # A fifth faster than encoding them together, which falls out of the processor's cache.
        features = (pad_or_trim(whisper.feature_extractor(_read(row))[:, :-1]) for row in rows)
        encoded = np.concatenate([np.array(whisper.encode(window)) for window in features])
        make = partial(Tokenizer, whisper.hf_tokenizer, whisper.model.is_multilingual, "transcribe")
        tokenizers = [make(row["lang"]) for row in rows]
        prompts = [[*tokenizer.sot_sequence, tokenizer.no_timestamps] for tokenizer in tokenizers]
        results = whisper.model.generate(StorageView.from_array(encoded), prompts, beam_size=1)
        return [tokenizers[0].decode(result.sequences_ids[0]) for result in results]

    size = max(_BATCH_SIZE // num_workers, 1)
    return _batched(manifest, texts_of, size, ThreadPoolExecutor(num_workers).map)


def faster_whisper_long(converted: str, manifest: str, size: int) -> Callable[[], Turn]:
    whisper, _ = _faster_whisper(converted)
    from faster_whisper import BatchedInferencePipeline

    [row], pipeline = _rows(manifest), BatchedInferencePipeline(whisper)

    def text_of(audio: Any) -> str:
        segments, _ = pipeline.transcribe(audio, language=row["lang"], beam_size=1, batch_size=size)
        return "".join(segment.text for segment in segments)

    text_of(_read(row)[: 10 * _SAMPLE_RATE])
    return lambda: Turn(texts=[text_of(_read(row))])


def transformers_clips(model: str, manifest: str, dtype: str) -> Callable[[], Turn]:
    import torch
    import transformers

    from nemo_like.cli.allocator import keep_freed_memory

    keep_freed_memory()
    processor = transformers.WhisperProcessor.from_pretrained(model)
    network = transformers.WhisperForConditionalGeneration.from_pretrained(model, dtype=getattr(torch, dtype))

    def texts_of(rows: list[dict[str, Any]]) -> list[str]:
        inputs = processor([*map(_read, rows)], sampling_rate=_SAMPLE_RATE, return_tensors="pt")
        languages = [row["lang"] for row in rows] if network.generation_config.is_multilingual else None
        tokens = network.generate(inputs.input_features.to(network.dtype), language=languages, num_beams=1)
        return processor.batch_decode(tokens, skip_special_tokens=True)

    return _batched(manifest, texts_of, _BATCH_SIZE)


def command(model: str, manifest: str, is_ours: bool) -> Callable[[], Turn]:
    [row] = _rows(manifest)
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


@cache
def _has_bf16() -> bool:
    import torch

    from nemo_like.devices import has_fast_bf16

    return has_fast_bf16(torch.device("cpu"))


def _comparisons_of(model: str, setup: Setup) -> list[Comparison]:
    name = short_name(model)
    converted, data = setup.work / f"ctranslate2-{name}", setup.data or setup.speech / "librispeech/dev.jsonl"
    label = setup.data_label or "librispeech/dev.jsonl"

    def comparison(kind: str, source: Path, num_clips: int, contenders: dict, rows: list[Row]) -> Comparison:
        manifest = setup.work / f"transcription-{kind}.jsonl"
        before = {"model": model, "converted": converted, "data": source, "num_clips": num_clips}
        return Comparison(
            f"transcription/{kind}/{name}",
            {
                key: Contender(
                    prepare, arguments | {"manifest": manifest}, max_turns=1 if key == "fp32" else None
                )
                for key, (prepare, arguments) in contenders.items()
            },
            rows,
            references=lambda: [row["text"] for row in _rows(manifest)],
            language=None if setup.data else "en",
            before=Contender(set_up, before | {"manifest": manifest}),
        )

    peers = {
        "CTranslate2 int8": (ctranslate2_clips, {"converted": converted, "is_spread": False}),
        "CTranslate2 int8, a worker a thread": (
            ctranslate2_clips,
            {"converted": converted, "is_spread": True},
        ),
        "transformers fp32": (transformers_clips, {"model": model, "dtype": "float32"}),
    }
    if _has_bf16():  # Without the hardware, it is several times slower than fp32.
        peers["transformers bf16"] = (transformers_clips, {"model": model, "dtype": "bfloat16"})
    stock = {"nemo_like": (ours, {"model": model})}
    contenders, work = stock | peers, f"Transcribing {label}, {name}"
    rows = [Row(work, "nemo_like", list(peers), 1.5, fp32="transformers fp32")]
    contenders["sampled"] = (ours, {"model": model, "window": "sampled"})
    rows.append(Row(f"{work}, `--window sampled`", "sampled", list(peers), 1.5, fp32="transformers fp32"))
    if setup.short_window and name == "whisper-tiny":
        contenders["short_window"] = (ours, {"model": setup.short_window})
        rows.append(Row(f"{work} after `short_window`", "short_window", list(peers), 3))
    found = [comparison("own" if setup.data else "dev", data, setup.scaled(_NUM_CLIPS), contenders, rows)]
    if setup.speech is not None:
        peers = {
            f"faster-whisper int8, batches of {n}": (faster_whisper_long, {"converted": converted, "size": n})
            for n in (4, _BATCH_SIZE)
        }
        rows = [Row(f"Transcribing the long chapter, {name}", "nemo_like", list(peers), 1.2, fp32="fp32")]
        stock["fp32"] = (ours, {"model": model, "precision": "fp32"})
        found.append(comparison("long", setup.speech / "long/chapter.jsonl", 0, stock | peers, rows))
    peer = "a transformers script"
    contenders = {key: (command, {"model": model, "is_ours": key != peer}) for key in ("nemo_like", peer)}
    rows = [Row(f"From the command to the text of one clip, {name}", "nemo_like", [peer], 1)]
    return [*found, comparison("own-command" if setup.data else "command", data, 1, contenders, rows)]


def comparisons(setup: Setup) -> list[Comparison]:
    if not setup.short_window:
        print("The short_window row is left out. Give its model as SHORT_WINDOW=RUN.", file=sys.stderr)
    return [comparison for model in setup.models for comparison in _comparisons_of(model, setup)]
