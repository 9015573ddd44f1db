"""Chooses how many windows are decoded together: on a card by its free memory, and elsewhere by the model."""

import math

import torch

from nemo_like.audio import SAMPLE_RATE
from nemo_like.devices import free_bytes
from nemo_like.inference.prepare import PreparedModel, source_of
from nemo_like.model import Model

# A larger batch gains little, since by then a step's time goes on reading each window's own keys.
MAX_BATCH_SIZE = 64
# The rest is for the allocator's fragments, the CUDA graph and retries with a beam.
_SHARE_OF_FREE_MEMORY = 0.8
# The most numbers that an encoder holds at once, for a second of audio. By their shapes, Canary-1B's first
# convolution holds 1.7 million, and a layer of large-v3 1.1 million.
_ENCODER_NUMBERS_A_SECOND = 2_000_000
# For an encoder that does not say how many frames it gives: Whisper's 20 ms, the shortest in use.
_SAMPLES_PER_FRAME = 320


def default_batch_size(model: Model) -> int:
    """The size that takes no account of the memory, so every rank gets the same."""
    # A large model's cross-attention keys take half a gigabyte for each full window.
    if source_of(model).num_parameters >= 500_000_000:
        return 8
    # In int8 much of a step's cost is the same for any batch, but twice as many full windows would add an
    # eighth to the memory of the whole process.
    is_int8 = isinstance(model, PreparedModel) and model.precision == "int8"
    return 32 if is_int8 and model.window == "fit" else 16


def fitting_batch_size(
    model: Model, *, seconds: float = math.inf, window: str | None = None, rows: int = 1
) -> int:
    """As many windows as a card has room for at this moment. The keywords are those of `window_bytes`."""
    if (free := free_bytes(model.device)) is None:
        return default_batch_size(model)
    count = _SHARE_OF_FREE_MEMORY * free // window_bytes(model, seconds=seconds, window=window, rows=rows)
    return max(1, min(int(count), MAX_BATCH_SIZE))


def window_bytes(model: Model, *, seconds: float = math.inf, window: str | None = None, rows: int = 1) -> int:
    """The most memory that one window adds to a batch, in a clip of up to `seconds`, with `rows` beams."""
    encoder, config = model.network.encoder, model.network.decoder.config
    size = 2 if isinstance(model, PreparedModel) and model.precision in ("bf16", "fp16") else 4
    clip = torch.tensor([round(min(seconds, model.max_seconds) * SAMPLE_RATE)])
    padding = "fit" if (window or model.window) == "fit" else "full"
    num_samples = int(encoder.padded_samples(clip, padding))
    num_frames = encoder.num_outputs(num_samples) or num_samples // _SAMPLES_PER_FRAME
    num_tokens = min(model.max_new_tokens(num_samples, 0, rows), model.max_tokens)

    # Each layer has a key and a value for each frame and token, and a greedy search keeps its queries too.
    cached = size * config.num_layers * config.width * (2 * num_frames + (2 * rows + 1) * num_tokens)
    # The encoder's output and its padded copy, and a few forms of the logits, are all in fp32.
    beside = 4 * (3 * num_frames * config.width + 4 * rows * config.vocab_size)
    return max(cached + beside, size * _ENCODER_NUMBERS_A_SECOND * num_samples // SAMPLE_RATE)
