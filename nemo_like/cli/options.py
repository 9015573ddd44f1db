"""Arguments that several commands share."""

import argparse
from typing import Any

from nemo_like.errors import InputError

_DECODING = ("language", "target_language", "beam", "batch_size", "device", "precision")


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a Hub id, a run's folder, a saved or transformers folder, a .nemo or .ckpt",
    )


def add_decoding(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("decoding")
    group.add_argument("--language", metavar="CODE", help="what is spoken (default: the row's, or detected)")
    group.add_argument(
        "--target-language", metavar="CODE", help="what to write; Whisper translates only to en"
    )
    group.add_argument("--beam", type=int, default=1, metavar="N", help="beam width (default: 1, greedy)")
    group.add_argument(
        "--batch-size", type=int, metavar="N", help="windows decoded together (default: 8 or 16)"
    )
    group.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    group.add_argument("--precision", default="auto", help="auto, fp32, bf16 or fp16")
    group.add_argument(
        "--slot",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a prompt field for every input, such as Canary's pnc=no or decodercontext=TEXT; repeatable",
    )


def decoding_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    slots = {}
    for slot in arguments.slot:
        name, equals, value = slot.partition("=")
        if not equals or name in vars(arguments):
            raise InputError(f"--slot {slot} names no prompt slot. Write NAME=VALUE, such as pnc=no.")
        slots[name] = value
    return slots | {name: getattr(arguments, name) for name in _DECODING}
