"""The flags that several commands share, and how parsed flags become a call's keywords.

A flag sets the keyword of its own name. One that is not given is not passed, so its default is declared
only in the function or in `DecodeOptions`.
"""

import argparse
import dataclasses
import inspect
import os
import re
from collections.abc import Callable
from typing import Any

from nemo_like.errors import InputError
from nemo_like.files import text_or_file
from nemo_like.launcher import is_launched

DATA_HELP = "a manifest, a table, a corpus folder, a folder of audio, Parquet or an hf:// id"
_SOURCE_FLAGS = ("split", "subset", "encoding", "separator", "tars", "kind", "codec", "time_unit")


def add_model(parser: argparse.ArgumentParser, also: str = "") -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help=f"a Hub id, a run's folder, a saved or transformers folder, a .nemo, .pt or .ckpt{also}",
    )


def add_overwrite(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace files that are not this command's own earlier output, though never an input",
    )


def add_decoding(parser: argparse.ArgumentParser, *, aligning: bool = False) -> None:
    group = parser.add_argument_group("decoding")
    group.add_argument("--language", metavar="CODE", help="what is spoken (default: the row's, or detected)")
    if not aligning:
        group.add_argument(
            "--target-language", metavar="CODE", help="what to write; Whisper translates only to en"
        )
        group.add_argument("--audio-track", type=int, metavar="N", help="of a video, from 0")
        group.add_argument(
            "--channel",
            type=_number_or_word,
            metavar="N|each|mix",
            help="one channel, from 0; each by itself; or their average (default: each for a call, else mix)",
        )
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
        "--no-vad",
        dest="vad",
        action="store_false",
        default=None,
        help="decode everything, in overlapping chunks",
    )
    group.add_argument("--beam", type=int, metavar="N", help="beam width (default: 1, greedy)")
    group.add_argument(
        "--batch-size",
        type=int,
        metavar="N",
        help="windows decoded together (default: 8 to 32; on a GPU, what fits)",
    )
    group.add_argument("--batch-tokens", type=int, metavar="N", help="the most token positions in a batch")
    group.add_argument("--quiet", action="store_true", help="show no progress or statistics")
    group.add_argument("--device", help="auto (the default), cpu, cuda or cuda:N")
    group.add_argument("--precision", help="auto (the default), fp32, tf32, bf16, fp16 or int8")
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


def _number_or_word(text: str) -> int | str:
    return int(text) if re.fullmatch("-?[0-9]+", text) else text


def add_source(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading data")
    group.add_argument(
        "--columns",
        action="append",
        default=[],
        metavar="ROLE=COLUMN,...",
        help="which column is the audio, text, duration, offset, end, speaker or language",
    )
    group.add_argument("--split", metavar="NAME", help="the split of a data set, such as train, test or all")
    group.add_argument(
        "--subset", metavar="NAME", help="a Hugging Face data set's configuration, or a workbook's sheet"
    )
    group.add_argument("--encoding", metavar="NAME", help="of text files, such as cp1251 (default: detected)")
    group.add_argument(
        "--time-unit", metavar="UNIT", help="of a table's times: s, ms, or how many make a second"
    )
    group.add_argument("--separator", metavar="CHAR", help="a table's separator (default: detected)")
    group.add_argument("--tars", metavar="PATTERN", help="a tarred set's archives, such as a_{0..7}.tar")
    group.add_argument("--kind", metavar="NAME", help="the kind of source (default: detected)")
    group.add_argument("--codec", metavar="MODEL", help="the codec that decodes rows with audio_tokens")
    group.add_argument("--allow-commands", action="store_true", help="run the shell pipes in a wav.scp")


# From flags to keywords


def keywords(arguments: argparse.Namespace, function: Callable[..., Any]) -> dict[str, Any]:
    """The flags that were given and that `function` has a keyword-only parameter for."""
    parameters = inspect.signature(function).parameters.values()
    return _given(arguments, {one.name for one in parameters if one.kind is one.KEYWORD_ONLY})


def decoding_keywords(arguments: argparse.Namespace, function: Callable[..., Any]) -> dict[str, Any]:
    """`keywords`, with the decoding options and prompt slots that `function` takes as `**settings`."""
    from nemo_like.inference.options import DecodeOptions  # It loads torch, which --help must not.

    option_names = {item.name for item in dataclasses.fields(DecodeOptions)}
    slots = named_values("--slot", arguments.slot, "pnc=no")
    if taken := slots.keys() & {*option_names, *inspect.signature(function).parameters}:
        raise InputError(f"--slot {min(taken)} names no prompt slot. Write NAME=VALUE, such as pnc=no.")
    options = _given(arguments, option_names) | {"hotwords": [*map(text_or_file, arguments.hotwords)]}
    if arguments.prompt:
        options["prompt"] = text_or_file(arguments.prompt)
    return slots | options | keywords(arguments, function)


def _given(arguments: argparse.Namespace, names: set[str]) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in names and value is not None}


def source_of(arguments: argparse.Namespace, path: str) -> str | dict[str, Any]:
    """`path` as the Python functions take DATA: with the flags for reading it, or alone if there are none."""
    settings = {name: getattr(arguments, name) for name in (*_SOURCE_FLAGS, "allow_commands")}
    settings["columns"] = _columns(arguments.columns)
    given = {name: value for name, value in settings.items() if value}
    return {"path": path} | given if given else path


def _columns(arguments: list[str]) -> dict[str, str]:
    # A column's name can hold a comma.
    pairs = [pair for argument in arguments for pair in re.split(r",\s*(?=[^,=]*=)", argument)]
    return {role.strip(): name for role, name in named_values("--columns", pairs, "text=Words").items()}


def named_values(flag: str, items: list[str], example: str) -> dict[str, str]:
    """The values of a flag that is repeated, with NAME=VALUE each time."""
    values: dict[str, str] = {}
    for item in items:
        name, equals, value = item.partition("=")
        if not equals:
            raise InputError(f"{flag} {item} has no value. Write NAME=VALUE, such as {example}.")
        if values.setdefault(name, value) != value:
            raise InputError(f"{flag} sets {name} twice, to {values[name]} and {value}. Give one.")
    return values


def share_rows() -> None:
    """For a command whose ranks share its rows. In Python, only torchrun's do."""
    from nemo_like.inference.bulk import share_among_srun_tasks

    share_among_srun_tasks()


def prints_results() -> bool:
    """Of the ranks that share a job, only the first does."""
    return not is_launched() or os.environ["RANK"] == "0"
