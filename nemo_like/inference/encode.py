"""Runs the encoder on a batch of windows, and detects their languages."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_like.audio import SAMPLE_RATE
from nemo_like.cores import in_rounds
from nemo_like.data.dataset import collate
from nemo_like.devices import computing_in
from nemo_like.inference.prepare import PreparedModel, choose_precision, source_of
from nemo_like.model import Model
from nemo_like.nn.cache import CrossCache
from nemo_like.nn.cpu.half_cache import HalfCrossCache
from nemo_like.nn.sparse_window import SAMPLED, ThinnedWindow, can_sample
from nemo_like.nn.whisper import SAMPLES_PER_POSITION, WhisperEncoder

# One position in so many of a window's silence is computed. Halving it costs far less than int8's rounding.
STRIDES = {"full": 2, SAMPLED: 4}


@dataclass(frozen=True)
class EncoderOutput:
    """One window as the encoder gave it. A search uses up its cache, so this is what a retry starts from."""

    # (frames, width)
    frames: Tensor
    frame_seconds: float
    # In a thinned window, (frames,): the log of how many frames each stands for.
    log_weights: Tensor | None = None


@contextmanager
def evaluating(model: Model) -> Iterator[None]:
    network = source_of(model).network
    was_training = network.training
    network.eval()
    try:
        yield
    finally:
        network.train(was_training)


@contextmanager
def decoding(model: Model, precision: str) -> Iterator[None]:
    """A prepared model keeps to its own precision. Any other is in fp32 on a CPU, unless one is named."""
    if isinstance(model, PreparedModel):
        precision = model.precision
    elif precision == "auto":
        precision = "fp32" if model.device.type == "cpu" else choose_precision(model, precision)
    with evaluating(model), torch.no_grad(), computing_in(precision, model.device):
        yield


def _is_in(model: Model, *precisions: str) -> bool:
    return isinstance(model, PreparedModel) and model.precision in precisions


def _sent(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def _encode_together(model: Model, audio: Sequence[np.ndarray], window: str) -> list[EncoderOutput]:
    encoder = model.network.encoder
    samples, lengths = collate(audio, 0.0, torch.float32)
    padded = encoder.padded_samples(lengths, window).tolist()
    samples, lengths = _sent(samples, model.device), _sent(lengths, model.device)
    if window == "full" and type(encoder) is WhisperEncoder and _is_in(model, "bf16", "fp16"):
        frames = encoder.transform(encoder.convolve_full_window(samples))
        counts = [frames.shape[1]] * len(frames)
    else:
        frames, counts = encoder(*encoder.extract(samples, lengths, window))
        counts = counts.tolist()
    return [
        EncoderOutput(row[:count], size / count / SAMPLE_RATE)
        for row, count, size in zip(frames, counts, padded, strict=True)
    ]


def encode_thinned(model: Model, audio: Sequence[np.ndarray], stride: int) -> list[EncoderOutput]:
    """Whisper's full window, whole if `stride` is one. In int8, each core takes a window of its own."""
    encoder = model.network.encoder
    assert isinstance(encoder, WhisperEncoder)
    # The convolutions always get every core, since the order of their sums may follow the count.
    clips = (_sent(collate([samples], 0.0, torch.float32)[0], model.device) for samples in audio)
    windows = [ThinnedWindow(encoder, clip, stride) for clip in clips]
    for index in range(len(encoder.layers)):
        pass_layer = partial(ThinnedWindow.pass_layer, index=index)
        if _is_in(model, "int8"):
            in_rounds(pass_layer, windows)
        else:
            list(map(pass_layer, windows))
    return [
        EncoderOutput(one.frames(), SAMPLES_PER_POSITION / SAMPLE_RATE, one.log_weights) for one in windows
    ]


def encode(model: Model, audio: Sequence[np.ndarray], window: str | None) -> list[EncoderOutput]:
    window = window or model.window
    # A processor takes one window at a time, which keeps it busy and stays in its cache.
    is_one_by_one = model.device.type == "cpu" and _is_in(model, "int8", "bf16")
    if window == SAMPLED or (window == "full" and is_one_by_one and can_sample(model.network.encoder)):
        return encode_thinned(model, audio, STRIDES[window])
    # int8 would magnify what a batch changes.
    if _is_in(model, "int8") or (window == "full" and is_one_by_one):
        return [item for samples in audio for item in _encode_together(model, [samples], window)]
    return _encode_together(model, audio, window)


def _projected(model: Model, encoded: Sequence[EncoderOutput]) -> CrossCache:
    if _is_in(model, "int8"):
        return HalfCrossCache(model.network.decoder, [item.frames for item in encoded], in_rounds)
    lengths = torch.tensor([len(item.frames) for item in encoded], device=model.device)
    frames = torch.nn.utils.rnn.pad_sequence([item.frames for item in encoded], batch_first=True)
    return model.network.decoder.cross_cache(frames, lengths)


def cross_cache(model: Model, encoded: Sequence[EncoderOutput]) -> CrossCache:
    cross = _projected(model, encoded)
    if weights := [item.log_weights for item in encoded if item.log_weights is not None]:
        size = cross.keys[0].shape[2]
        rows = [F.pad(row, (0, size - len(row)), value=-torch.inf) for row in weights]
        cross.mask = torch.stack(rows)[:, None, None].to(cross.dtype)
    return cross
