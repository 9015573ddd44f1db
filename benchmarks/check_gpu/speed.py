"""Our training and decoding of large-v3 beside those of transformers, on the same weights and clips.

Both sides compute in the device's default half precision. Each is timed once it is warm, and transformers
gets the largest batch that fits, up to ours.
"""

import importlib.util
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import soundfile
import torch

import nemo_like
from benchmarks.check_gpu.bench import Bench, Figure, Skipped, read_rows
from benchmarks.check_gpu.random_whisper import NUM_TOKENS
from benchmarks.check_gpu.training import by_step, train
from nemo_like.audio import SAMPLE_RATE
from nemo_like.devices import DTYPES, free_bytes, free_memory
from nemo_like.parallel import chunked

PEERS = ("transformers", "peft")
_TRAINING_TARGET, _DECODING_TARGET = 3, 2
# The longest clip, with the silence that a fitted window adds.
_PADDED_SECONDS = 9
# The layers that `recipe=lora` adapts, by their names in transformers.
_ADAPTED = ["q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2"]
_PEER_TURNS = 3
# What our step is reckoned to need of a card, by the number of batches that it is split into.
_BYTES_NEEDED = {1: 35e9, 2: 20e9, 4: 12e9}


class _Peer:
    """transformers' Whisper, with its weights in half precision."""

    def __init__(self, bench: Bench) -> None:
        import transformers

        self._bench, folder = bench, bench.whisper("large-v3")
        # A toy's half precision would only time the emulation.
        self.dtype = DTYPES[bench.half_precisions[0]] if bench.has_card else torch.float32
        network = transformers.WhisperForConditionalGeneration.from_pretrained(folder, dtype=self.dtype)
        self.network: Any = network.to(bench.device)
        self.processor = transformers.WhisperProcessor.from_pretrained(folder)

    def features(self, rows: list[dict[str, Any]]) -> torch.Tensor:
        paths = (self._bench.clips().with_name(row["audio_filepath"]) for row in rows)
        audio, device = [soundfile.read(path, dtype="float32")[0] for path in paths], self._bench.device
        extracted = self.processor.feature_extractor(
            audio, sampling_rate=SAMPLE_RATE, return_tensors="pt", device=str(device)
        )
        return extracted.input_features.to(device, self.dtype)

    def time(self, work: Callable[[int], None], batch_size: int, num_turns: int) -> tuple[float, int]:
        """The seconds of `work(batch_size)`, and that size, which is halved until the warm-up fits."""
        while True:
            try:
                work(batch_size)
                break
            except torch.OutOfMemoryError:
                if batch_size == 1:
                    raise
            self.network.zero_grad()
            free_memory()
            batch_size //= 2
        return median(self._seconds(work, batch_size) for _ in range(num_turns)), batch_size

    def _seconds(self, work: Callable[[int], None], batch_size: int) -> float:
        synchronize = torch.get_device_module(self._bench.device).synchronize
        synchronize()
        started = time.perf_counter()
        work(batch_size)
        synchronize()
        return time.perf_counter() - started


def _require_peers() -> None:
    if missing := [name for name in PEERS if importlib.util.find_spec(name) is None]:
        raise Skipped(f"The comparison needs `pip install {' '.join(missing)}`.")


def _ratio(bench: Bench, ours: float, theirs: float, their_batch: int, target: int) -> Iterator[Figure]:
    yield Figure("transformers, s of audio a second", theirs)
    yield Figure("transformers, clips in a batch", their_batch)
    yield Figure("times as fast", ours / theirs, at_least=target if bench.has_card else None, is_target=True)


def training_speed(bench: Bench, out: Path) -> Iterator[Figure]:
    """A step of LoRA, with no replay on either side. Ours reads its audio, and theirs is given features."""
    _require_peers()
    num_clips = bench.size.clips_per_step
    # On a smaller card a step is taken in parts, as the peer's is.
    room = free_bytes(bench.device) or math.inf
    split = next((parts for parts, needed in _BYTES_NEEDED.items() if room >= needed), 8)
    settings = ["recipe=[lora,plain]", f"data.batch_duration={num_clips * _PADDED_SECONDS / split}"]
    settings += [
        f"trainer.accumulate_grad_batches={split}",
        f"trainer.val_check_interval={bench.size.num_steps * split}",
    ]
    train(bench, out, bench.whisper("large-v3"), *settings, f"optim.lr={bench.size.lr}")
    speeds = list(by_step(out, "audio_seconds_per_second").values())
    ours = median(speeds[len(speeds) // 2 :])
    yield Figure("ours, s of audio a second", ours)
    free_memory()

    import peft

    peer, rows, device = _Peer(bench), read_rows(bench.clips())[:num_clips], bench.device
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules=_ADAPTED)
    network = peft.get_peft_model(peer.network, config).train()
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-5, fused=True)
    scaler = torch.amp.GradScaler(device.type, enabled=peer.dtype == torch.float16)
    features = peer.features(rows)
    text = peer.processor.tokenizer([f" {row['text']}" for row in rows], padding=True, return_tensors="pt")
    labels = text.input_ids.masked_fill(text.attention_mask == 0, -100).to(device)

    def step(batch_size: int) -> None:
        for some, own in zip(features.split(batch_size), labels.split(batch_size), strict=True):
            with torch.autocast(device.type, peer.dtype, enabled=bench.has_card):
                loss = network(input_features=some, labels=own, use_cache=False).loss
            scaler.scale(loss * len(some) / num_clips).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    seconds, batch_size = peer.time(step, num_clips, _PEER_TURNS)
    theirs = sum(row["duration"] for row in rows) / seconds
    yield from _ratio(bench, ours, theirs, batch_size, _TRAINING_TARGET)


def decoding_speed(bench: Bench, out: Path) -> Iterator[Figure]:
    """From files to greedy text, with the model loaded. Both sides must write as many words."""
    _require_peers()
    rows = read_rows(bench.clips())
    audio_seconds, num_words = sum(row["duration"] for row in rows), NUM_TOKENS * len(rows)
    model = nemo_like.load(bench.whisper("large-v3"), device=bench.device)
    nemo_like.transcribe(model, bench.clips(), language=bench.size.language)
    started = time.perf_counter()
    results = nemo_like.transcribe(model, bench.clips(), language=bench.size.language)
    ours, our_batch = audio_seconds / (time.perf_counter() - started), results.statistics["final_batch_size"]
    yield Figure("ours, s of audio a second", ours)
    yield Figure("ours, clips in a batch", min(our_batch, len(rows)))
    yield Figure("ours, windows decoded again", results.statistics["num_window_retries"])
    del model
    free_memory()

    peer, their_texts = _Peer(bench), list[str]()

    def transcribe(batch_size: int) -> None:
        their_texts.clear()
        for batch in chunked(rows, batch_size):
            features = peer.features(list(batch))
            tokens = peer.network.generate(features, language=bench.size.language, task="transcribe")
            their_texts.extend(peer.processor.batch_decode(tokens, skip_special_tokens=True))

    seconds, batch_size = peer.time(transcribe, min(our_batch, len(rows)), 1)
    for side, texts in (("ours", [row["pred_text"] for row in results]), ("transformers", their_texts)):
        written = len(" ".join(texts).split()) / num_words
        yield Figure(f"{side}, share of the words written", written, at_least=0.95, at_most=1.05)
    yield from _ratio(bench, ours, audio_seconds / seconds, batch_size, _DECODING_TARGET)
