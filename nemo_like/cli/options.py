"""Arguments that several commands share."""

import argparse
import os
from pathlib import Path
from typing import Any

from nemo_like.errors import InputError

_DECODING = (
    *("language", "target_language", "beam", "batch_size", "batch_tokens", "device", "precision"),
    *("vad", "prompt", "audio_track", "channel", "quiet", "compile", "window"),
)
# A slot of one of these names would collide with a keyword of the commands' functions.
_KEYWORDS = (
    *_DECODING,
    *("model", "inputs", "data", "out", "output", "format", "terms", "normalizer", "timestamps", "frames"),
    *("hotwords", "keep_special_tokens", "max_seconds", "on_batch", "distributed", "overwrite", "stats"),
)


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a Hub id, a run's folder, a saved or transformers folder, a .nemo or .ckpt",
    )


def add_overwrite(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace files that are not this command's own earlier output, though never an input",
    )


def named_values(flag: str, items: list[str], example: str) -> dict[str, str]:
    """Of a flag that is repeated, with NAME=VALUE each time."""
    values: dict[str, str] = {}
    for item in items:
        name, equals, value = item.partition("=")
        if not equals:
            raise InputError(f"{flag} {item} has no value. Write NAME=VALUE, such as {example}.")
        if values.setdefault(name, value) != value:
            raise InputError(f"{flag} sets {name} twice, to {values[name]} and {value}. Give one.")
    return values


def add_decoding(parser: argparse.ArgumentParser, *, aligning: bool = False) -> None:
    group = parser.add_argument_group("decoding")
    group.add_argument("--language", metavar="CODE", help="what is spoken (default: the row's, or detected)")
    if not aligning:
        group.add_argument(
            "--target-language", metavar="CODE", help="what to write; Whisper translates only to en"
        )
        group.add_argument("--audio-track", type=int, default=0, metavar="N", help="of a video, from 0")
        group.add_argument("--channel", type=int, metavar="N", help="from 0 (default: the average of all)")
    group.add_argument(
        "--prompt", metavar="TEXT", help="context, or a file of it, read as if it came before the audio"
    )
    group.add_argument(
        "--hotwords",
        action="append",
        default=[],
        metavar="LIST",
        help="names and terms to favour, separated by commas, or a file of them; repeatable",
    )
    group.add_argument(
        "--no-vad", dest="vad", action="store_false", help="decode everything, in overlapping chunks"
    )
    group.add_argument("--beam", type=int, default=1, metavar="N", help="beam width (default: 1, greedy)")
    group.add_argument(
        "--batch-size", type=int, metavar="N", help="windows decoded together (default: 8 to 32)"
    )
    group.add_argument("--batch-tokens", type=int, metavar="N", help="the most token positions in a batch")
    group.add_argument("--quiet", action="store_true", help="show no progress or statistics")
    group.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    group.add_argument("--precision", default="auto", help="auto, fp32, tf32, bf16, fp16 or int8")
    group.add_argument(
        "--window", help="Whisper's: full, fit, or sampled, which is fast (default: the model's)"
    )
    group.add_argument(
        "--compile", action="store_true", help="compile the model first, for long jobs on a GPU"
    )
    group.add_argument(
        "--slot",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a prompt field for every input, such as Canary's pnc=no or decodercontext=TEXT; repeatable",
    )


def _text_or_file(text: str) -> str | Path:
    """A name that looks like a file's counts as one even if it is missing, so that the mistake is told."""
    is_name = "," not in text and text.lower().endswith((".txt", ".csv", ".tsv"))
    # os.path.isfile, unlike Path's, does not raise on a text that is too long to be a name.
    return Path(text) if is_name or os.path.isfile(text) else text  # noqa: PTH113


def decoding_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    slots: dict[str, Any] = named_values("--slot", arguments.slot, "pnc=no")
    if taken := slots.keys() & _KEYWORDS:
        raise InputError(f"--slot {min(taken)} names no prompt slot. Write NAME=VALUE, such as pnc=no.")
    settings = {name: getattr(arguments, name) for name in _DECODING if name in arguments}
    prompt = arguments.prompt and _text_or_file(arguments.prompt)
    return slots | settings | {"hotwords": [*map(_text_or_file, arguments.hotwords)], "prompt": prompt}


def prints_results() -> bool:
    """Of the ranks that share a job, only the first does."""
    from nemo_like.inference.bulk import is_launched

    return not is_launched() or os.environ["RANK"] == "0"
