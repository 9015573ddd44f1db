"""Neural codecs, which turn a matrix of codes back into sound: Mimi, EnCodec, DAC and Qwen3-TTS's."""

import math
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nemo_like.errors import InputError, first_line
from nemo_like.files import read_json

_QWEN = "qwen3_tts_tokenizer_12hz"
# A decoder's memory grows by tens of megabytes a second, so longer rows are decoded in windows.
_WINDOW_SECONDS = 60
_SECONDS_BEFORE, _SECONDS_AFTER = 10, 1

_loading = threading.Lock()


def _new_lock() -> None:
    global _loading
    _loading = threading.Lock()


if hasattr(os, "register_at_fork"):
    # A worker that is forked while another thread loads would otherwise wait for ever.
    os.register_at_fork(after_in_child=_new_lock)


@dataclass(frozen=True)
class Codec:
    """Describes a neural codec, from its config.json alone. Its weights are not read until `decode`."""

    # A Hub id, or an absolute folder.
    name: str
    kind: str
    sample_rate: int
    samples_per_frame: int
    codebook_size: int
    # The numbers of codebooks that it can decode, and those that it is commonly run with.
    possible_codebooks: range
    usual_codebooks: tuple[int, ...]
    # How many samples the decoder's output falls short of a whole number of frames.
    shortfall: int = 0

    @property
    def own_time_axis(self) -> int:
        """Which axis is time in the matrices that the codec's own encoder returns."""
        return 0 if self.kind == _QWEN else 1

    @property
    def frame_rate(self) -> float:
        return self.sample_rate / self.samples_per_frame

    def num_samples(self, num_frames: int) -> int:
        return num_frames * self.samples_per_frame - self.shortfall


def _mimi(name: str, config: dict[str, Any]) -> Codec:
    most, hop = config["num_quantizers"], 2 * math.prod(config["upsampling_ratios"])
    possible = range(config["num_semantic_quantizers"], most + 1)
    return Codec(name, "mimi", config["sampling_rate"], hop, config["codebook_size"], possible, (8, 16, most))


def _encodec(name: str, config: dict[str, Any]) -> Codec:
    if config.get("chunk_length_s") or config.get("normalize"):
        raise InputError(
            f"The codec {name} needs a loudness scale for each chunk, which audio_tokens does not hold. "
            "Use an EnCodec without one, such as facebook/encodec_24khz."
        )
    rate, hop, size = config["sampling_rate"], math.prod(config["upsampling_ratios"]), config["codebook_size"]
    bits_a_second = math.ceil(rate / hop) * math.ceil(math.log2(size))
    usual = tuple(int(1000 * kbps // bits_a_second) for kbps in config["target_bandwidths"])
    return Codec(name, "encodec", rate, hop, size, range(1, usual[-1] + 1), usual)


def _dac(name: str, config: dict[str, Any]) -> Codec:
    most, strides = config["n_codebooks"], config["downsampling_ratios"]
    # Each layer with an odd stride loses a sample, which the layers after it multiply.
    shortfall = sum(stride % 2 * math.prod(strides[:index]) for index, stride in enumerate(strides))
    rate, size = config["sampling_rate"], config["codebook_size"]
    return Codec(name, "dac", rate, math.prod(strides), size, range(1, most + 1), (most,), shortfall)


def _qwen(name: str, config: dict[str, Any]) -> Codec:
    decoder = config | (config.get("decoder_config") or {})
    count, size = decoder["num_quantizers"], decoder["codebook_size"]
    rate, hop = config["output_sample_rate"], config["decode_upsample_rate"]
    return Codec(name, _QWEN, rate, hop, size, range(count, count + 1), (count,))


_KINDS = {"mimi": _mimi, "encodec": _encodec, "dac": _dac, _QWEN: _qwen}
# The defaults of each kind's config class, since a config.json may leave them out.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "mimi": {
        "sampling_rate": 24_000,
        "codebook_size": 2_048,
        "upsampling_ratios": [8, 6, 5, 4],
        "num_quantizers": 32,
        "num_semantic_quantizers": 1,
    },
    "encodec": {
        "sampling_rate": 24_000,
        "codebook_size": 1_024,
        "upsampling_ratios": [8, 5, 4, 2],
        "target_bandwidths": [1.5, 3, 6, 12, 24],
    },
    "dac": {
        "sampling_rate": 16_000,
        "codebook_size": 1_024,
        "downsampling_ratios": [2, 4, 8, 8],
        "n_codebooks": 9,
    },
    _QWEN: {
        "output_sample_rate": 24_000,
        "codebook_size": 2_048,
        "decode_upsample_rate": 1_920,
        "num_quantizers": 16,
    },
}
_CHOICES = "Name a Mimi, EnCodec, DAC or 12 Hz Qwen3-TTS tokenizer model, such as kyutai/mimi."


def _hub_config(name: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(name, "config.json")
        return Path(cached if isinstance(cached, str) else hf_hub_download(name, "config.json"))
    except Exception as error:  # The client raises its own errors and those of its HTTP library.
        raise InputError(
            f"The codec {name} is not a folder here, and the Hub did not supply it ({first_line(error)}). "
            f"{_CHOICES}"
        ) from error


@cache
def _described(name: str) -> Codec:
    config = read_json(Path(name, "config.json") if Path(name).is_dir() else _hub_config(name))
    kind = str(config.get("model_type"))
    if kind not in _KINDS:
        raise InputError(f"The codec {name} is a model of type {kind[:40]}. {_CHOICES}")
    try:
        return _KINDS[kind](name, _DEFAULTS[kind] | {k: v for k, v in config.items() if v is not None})
    except (IndexError, TypeError, ValueError, ZeroDivisionError) as error:
        raise InputError(
            f"The config.json of the codec {name} is damaged ({first_line(error)}). Save the model again."
        ) from None


def find_codec(name: str | os.PathLike[str]) -> Codec:
    """`name` is a Hub id or a transformers folder. This reads only its config.json, and only once."""
    folder = Path(name).expanduser()
    return _described(str(folder.absolute()) if os.path.isdir(folder) else str(name))  # noqa: PTH112


def _network_class(codec: Codec) -> Any:
    try:
        if codec.kind == _QWEN:
            from qwen_tts.core import Qwen3TTSTokenizerV2Model

            return Qwen3TTSTokenizerV2Model
        import transformers

        return getattr(transformers, f"{codec.kind.capitalize()}Model")
    except (ImportError, OSError) as error:
        extra = "qwen" if codec.kind == _QWEN else "codec"
        raise InputError(
            f"The codec {codec.name} needs a package that does not load ({first_line(error)}). "
            f"Run: pip install 'nemo_like[{extra}]'"
        ) from None


@cache
def _network(codec: Codec) -> Any:
    network_class = _network_class(codec)
    from transformers.utils import logging

    had_bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        # Building a network draws random numbers, which would shift a training run's dropout.
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            network, report = network_class.from_pretrained(codec.name, output_loading_info=True)
    except Exception as error:  # transformers passes on those of the Hub, safetensors and torch.
        raise InputError(
            f"The codec {codec.name} did not load ({first_line(error)}). Check that its files are whole."
        ) from error
    finally:
        if had_bars:
            logging.enable_progress_bar()
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"The codec {codec.name} lacks weights, such as {missing[0]}. Save it again.")
    return network.float().eval()


# Each takes the network and codes (1, codebooks, frames).
_DECODERS: dict[str, Callable[[Any, torch.Tensor], Any]] = {
    "mimi": lambda network, codes: network.decode(codes),
    "encodec": lambda network, codes: network.decode(codes[None], [None]),
    "dac": lambda network, codes: network.decode(audio_codes=codes),
    _QWEN: lambda network, codes: network.decode(codes.transpose(1, 2)),
}


# A row is often read several times running, or in several blocks.
@lru_cache(maxsize=2)
def _decode_whole(codec: Codec, codes: tuple[tuple[int, ...], ...]) -> np.ndarray:
    with _loading:
        network = _network(codec)
    # Audio is also loaded inside the speech model's autocast.
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        decoded = _DECODERS[codec.kind](network, torch.tensor(codes, dtype=torch.long)[None]).audio_values[0]
    return np.atleast_2d(decoded.numpy()).mean(axis=0)


def decode(codec: Codec, codes: np.ndarray, start: int = 0, end: int | None = None) -> np.ndarray:
    """Codes (codebooks, frames) -> the float32 samples from `start` to `end`, at the codec's rate."""
    total, hop = codec.num_samples(codes.shape[1]), codec.samples_per_frame
    end = total if end is None else min(end, total)
    window, before, after = (
        math.ceil(seconds * codec.frame_rate)
        for seconds in (_WINDOW_SECONDS, _SECONDS_BEFORE, _SECONDS_AFTER)
    )
    pieces = [np.empty(0, np.float32)]
    # The windows are fixed, so a stretch sounds the same however it is asked for.
    for first in range(start // hop // window * window, math.ceil(end / hop), window):
        origin = max(first - before, 0)
        samples = _decode_whole(codec, tuple(map(tuple, codes[:, origin : first + window + after].tolist())))
        low, high = max(start, first * hop), min(end, (first + window) * hop)
        pieces.append(samples[low - origin * hop : high - origin * hop])
    return np.concatenate(pieces)
