"""Whisper in the other runtimes, all greedy: how each is given its weights, and how it is called.

Only `convert` and transformers import torch, so no other's memory includes it. With `is_spread`, each of a
runtime's threads takes clips of its own, and otherwise they share each operation.
"""

import ctypes
import json
import os
import shutil
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from benchmarks.comparison import Turn

SAMPLE_RATE, _BATCH_SIZE = 16_000, 16
_POSITIONS_A_SECOND, _WINDOW_POSITIONS = 50, 1500


def convert(
    model: Any, folder: Path, to: str, quantize: str | None = None, padding: int | None = None
) -> None:
    """Exports it, unless that is done. `padding` is the seconds after a clip, if the graph adds them.

    `dynamic-int8` is that of sherpa-onnx's own models, with one scale for all of a layer's input.
    """
    import nemo_like

    stamp, version = folder / "made-from", f"{model.digest()} {nemo_like.__version__}"
    if stamp.exists() and stamp.read_text() == version:
        return
    shutil.rmtree(folder, ignore_errors=True)
    if padding is not None:
        model = nemo_like.load(model.origin, device="cpu")
        encoder, model.window = model.network.encoder, "fit"
        encoder.config = replace(encoder.config, tail_positions=padding * _POSITIONS_A_SECOND)
    nemo_like.export(
        model,
        folder,
        to=to,
        quantize="int8" if quantize == "dynamic-int8" else quantize,
        check=False,
        quiet=True,
    )
    if quantize == "dynamic-int8":
        import onnx
        from onnxruntime.quantization import quantize_dynamic

        # Only the encoder: the decoder stays in the export's own int8, which is more accurate.
        plain = nemo_like.export(model, folder / "fp32", to=to, check=False, quiet=True)
        graph = onnx.load(plain / "encoder.onnx")
        shutil.rmtree(plain)
        for node in graph.graph.node:
            if node.op_type == "Gemm" and not node.input[-1]:  # The quantiser would take it for a bias.
                node.input.pop()
        quantize_dynamic(graph, folder / "encoder.onnx", op_types_to_quantize=["MatMul"], per_channel=True)
    stamp.write_text(version)


def read_rows(manifest: str | Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(manifest).read_text().splitlines()]


def read_audio(row: dict[str, Any]) -> Any:
    import soundfile

    return soundfile.read(row["audio_filepath"], dtype="float32")[0]


def _batched(
    manifest: str, texts_of: Callable[[list[dict[str, Any]]], list[str]], size: int, each: Callable = map
) -> Callable[[], Turn]:
    """Warms up, and returns a turn that gives `texts_of` the rows in batches."""
    rows = read_rows(manifest)
    texts_of(rows[-1:])
    batches = [rows[start : start + size] for start in range(0, len(rows), size)]
    return lambda: Turn(texts=[text for texts in each(texts_of, batches) for text in texts])


def _threads_and_workers(is_spread: bool) -> tuple[int, int]:
    count = int(os.environ["OMP_NUM_THREADS"])
    return (1, count) if is_spread else (count, 1)


def _faster_whisper(converted: str, is_spread: bool = False) -> tuple[Any, int]:
    sys.modules["torch"] = sys.modules["transformers"] = None  # It would import them, and need neither.
    import faster_whisper

    del sys.modules["torch"], sys.modules["transformers"]
    threads, workers = _threads_and_workers(is_spread)
    options = {"compute_type": "int8", "cpu_threads": threads, "num_workers": workers}
    return faster_whisper.WhisperModel(converted, "cpu", **options), workers


def ctranslate2_clips(converted: str, manifest: str, is_spread: bool) -> Callable[[], Turn]:
    import numpy as np

    whisper, num_workers = _faster_whisper(converted, is_spread)
    from ctranslate2 import StorageView
    from faster_whisper.audio import pad_or_trim
    from faster_whisper.tokenizer import Tokenizer

    def texts_of(rows: list[dict[str, Any]]) -> list[str]:
        # A fifth faster than encoding them together, which falls out of the processor's cache.
        features = (pad_or_trim(whisper.feature_extractor(read_audio(row))[:, :-1]) for row in rows)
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

    [row], pipeline = read_rows(manifest), BatchedInferencePipeline(whisper)

    def text_of(audio: Any) -> str:
        segments, _ = pipeline.transcribe(audio, language=row["lang"], beam_size=1, batch_size=size)
        return "".join(segment.text for segment in segments)

    text_of(read_audio(row)[: 10 * SAMPLE_RATE])
    return lambda: Turn(texts=[text_of(read_audio(row))])


def whisper_cpp_clips(
    converted: str, manifest: str, is_spread: bool, build: str, flash: bool = True, padding: int | None = None
) -> Callable[[], Turn]:
    """`build` is a folder that may have one for this processor. `padding` is the seconds after a clip."""
    sys.path.insert(0, build)
    # Such a build looks for its libraries in the temporary folder where it was made.
    for name in ("ggml-base", "ggml-cpu", "ggml", "whisper"):
        if (library := Path(build, f"lib{name}.so")).exists():
            ctypes.CDLL(str(library))
    from pywhispercpp.model import Model

    threads, workers = _threads_and_workers(is_spread)
    context = {"use_gpu": False, "flash_attn": flash}
    # One pass with no times and no fallback, which is the others' work.
    search = {"no_timestamps": True, "temperature_inc": 0.0, "no_speech_thold": 1.0, "suppress_nst": True}
    idle: SimpleQueue[Any] = SimpleQueue()
    for _ in range(workers):
        path = f"{converted}/ggml-model.bin"
        idle.put(Model(path, context_params=context, n_threads=threads, print_progress=False, **search))

    def texts_of(rows: list[dict[str, Any]]) -> list[str]:
        [row], model = rows, idle.get()
        size = (
            _WINDOW_POSITIONS if padding is None else int((row["duration"] + padding) * _POSITIONS_A_SECOND)
        )
        # Its flash attention reads keys up to a multiple of 256, and its fast products want one of 32.
        size = min(size + -size % (256 if flash else 32), _WINDOW_POSITIONS)
        try:
            segments = model.transcribe(read_audio(row), language=row["lang"], audio_ctx=size)
        finally:
            idle.put(model)
        return [" ".join(segment.text for segment in segments)]

    take_turn = _batched(manifest, texts_of, 1, ThreadPoolExecutor(workers).map)
    # PyPI's build has only AVX2.
    built_for = next((name for name in ("AVX512", "AVX2") if f"{name} = 1" in Model.system_info()), "")
    return lambda: replace(take_turn(), note=built_for and f"built for {built_for}")


def sherpa_clips(converted: str, manifest: str, is_spread: bool) -> Callable[[], Turn]:
    import numpy as np
    from sherpa_onnx import OfflineRecognizer

    threads, workers = _threads_and_workers(is_spread)
    files = [f"{converted}/{name}" for name in ("encoder.onnx", "decoder.onnx", "tokens.txt")]
    recognizer_of = cache(partial(OfflineRecognizer.from_whisper, *files, num_threads=threads))

    def texts_of(rows: list[dict[str, Any]]) -> list[str]:
        [row] = rows
        recognizer = recognizer_of(language=row["lang"])
        stream = recognizer.create_stream()
        stream.set_option("max_tokens_per_second", "30")  # Its own limit cuts off fast speech.
        stream.accept_waveform(SAMPLE_RATE, np.pad(read_audio(row), (80, 0)))  # Its frames are 5 ms late.
        recognizer.decode_stream(stream)
        return [stream.result.text]

    return _batched(manifest, texts_of, 1, ThreadPoolExecutor(workers).map)


def transformers_clips(model: str, manifest: str) -> Callable[[], Turn]:
    import torch
    import transformers

    from nemo_like.cli.allocator import keep_freed_memory

    keep_freed_memory()
    processor = transformers.WhisperProcessor.from_pretrained(model)
    network = transformers.WhisperForConditionalGeneration.from_pretrained(model, dtype=torch.float32)

    def texts_of(rows: list[dict[str, Any]]) -> list[str]:
        inputs = processor([*map(read_audio, rows)], sampling_rate=SAMPLE_RATE, return_tensors="pt")
        languages = [row["lang"] for row in rows] if network.generation_config.is_multilingual else None
        tokens = network.generate(inputs.input_features, language=languages, num_beams=1)
        return processor.batch_decode(tokens, skip_special_tokens=True)

    return _batched(manifest, texts_of, _BATCH_SIZE)
