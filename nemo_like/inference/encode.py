"""Runs the encoder on a batch of windows, and makes the keys and values that the decoder attends to.

A `window_mode` says how a short window is padded: `full`, `fit` or `sampled`. None is the model's own way.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nemo_like.audio import SAMPLE_RATE
from nemo_like.data.dataset import collate
from nemo_like.devices import computing_in
from nemo_like.inference.prepare import PreparedModel, choose_precision, source_of
from nemo_like.model import Model
from nemo_like.nn.cache import CrossCache
from nemo_like.nn.cpu.attention import Int8CrossCache, has_int8_tables
from nemo_like.nn.cpu.linear import faster_fp32_products
from nemo_like.nn.sparse_window import SAMPLED

# One position in so many of a window's silence is computed. Halving it costs far less than int8's rounding.
STRIDES = {"full": 2, SAMPLED: 4}


@dataclass(frozen=True)
class EncoderOutput:
    """The encoder's output for one window. A search uses up its cache, so a retry starts from this."""

    # (frames, width)
    frames: Tensor
    frame_seconds: float
    # In a thinned window, (frames,): the log of how many frames each stands for.
    log_weights: Tensor | None = None


@contextmanager
def decoding(model: Model, precision: str) -> Iterator[None]:
    """Eval mode, no gradients and the precision, for all that runs the network here.

    A prepared model keeps to its own precision. Any other is in fp32 on a CPU, unless one is named.
    """
    if isinstance(model, PreparedModel):
        precision = model.precision
    elif precision == "auto":
        precision = "fp32" if model.device.type == "cpu" else choose_precision(model, precision)
    is_plain = _is_prepared_in(model, "fp32") and model.device.type == "cpu" and not _is_compiled(model)
    products = faster_fp32_products(model.network.decoder.config.width) if is_plain else nullcontext()
    with evaluating(model), torch.no_grad(), computing_in(precision, model.device), products:
        yield


@contextmanager
def evaluating(model: Model) -> Iterator[None]:
    """Eval mode until the block ends, since a model is also decoded in the midst of training."""
    network = source_of(model).network
    was_training = network.training
    network.eval()
    try:
        yield
    finally:
        network.train(was_training)


def encode(model: Model, audio: Sequence[np.ndarray], window_mode: str | None) -> list[EncoderOutput]:
    """`audio` has each window's samples (samples,), at 16 kHz."""
    mode = window_mode or model.window
    # A CPU takes one full window at a time, which keeps it busy and stays in its cache.
    is_one_by_one = mode == "full" and model.device.type == "cpu" and isinstance(model, PreparedModel)
    may_thin = is_one_by_one and _is_prepared_in(model, "int8", "bf16")
    if mode == SAMPLED or (may_thin and model.network.encoder.has_sparse_window):
        return encode_thinned(model, audio, STRIDES[mode])
    # int8 would magnify what a batch changes.
    if is_one_by_one or _is_prepared_in(model, "int8"):
        return [encoded for samples in audio for encoded in _encode_batch(model, [samples], mode)]
    return _encode_batch(model, audio, mode)


def _encode_batch(model: Model, audio: Sequence[np.ndarray], mode: str) -> list[EncoderOutput]:
    encoder = model.network.encoder
    samples, lengths = collate(audio, 0.0, torch.float32)
    padded = encoder.padded_samples(lengths, mode).tolist()
    samples, lengths = _to_device(samples, model.device), _to_device(lengths, model.device)
    frames, counts = encoder(*encoder.extract(samples, lengths, mode))
    return [
        EncoderOutput(row[:count], size / count / SAMPLE_RATE)
        for row, count, size in zip(frames, counts.tolist(), padded, strict=True)
    ]


def encode_thinned(model: Model, audio: Sequence[np.ndarray], stride: int) -> list[EncoderOutput]:
    """Full windows with one position in `stride` of their padding, for an encoder with a sparse window."""
    clips = (_to_device(collate([samples], 0.0, torch.float32)[0][0], model.device) for samples in audio)
    windows = model.network.encoder.forward_thinned(clips, stride)
    frame_seconds = model.network.encoder.samples_per_frame / SAMPLE_RATE
    return [EncoderOutput(frames, frame_seconds, weights) for frames, weights in windows]


def cross_cache(model: Model, encoded: Sequence[EncoderOutput]) -> CrossCache:
    """The cross-attention keys and values of every decoder layer, with a row for each window."""
    decoder, frames = model.network.decoder, [one.frames for one in encoded]
    bias = None
    if weights := [one.log_weights for one in encoded if one.log_weights is not None]:
        bias = pad_sequence(weights, batch_first=True, padding_value=-torch.inf).to(frames[0].dtype)
    if _is_prepared_in(model, "int8") and has_int8_tables():
        return Int8CrossCache(decoder, frames, bias)
    lengths = torch.tensor([*map(len, frames)], device=model.device)
    return decoder.cross_cache(pad_sequence(frames, batch_first=True), lengths, bias)


def _is_prepared_in(model: Model, *precisions: str) -> bool:
    return isinstance(model, PreparedModel) and model.precision in precisions


def _is_compiled(model: Model) -> bool:
    return isinstance(model, PreparedModel) and model.compiled_step is not None


def _to_device(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
