"""The arguments that say how to read DATA."""

import argparse
import re
from typing import Any

from nemo_like.cli.options import named_values

DATA_HELP = "a manifest, a table, a corpus folder, a folder of audio, Parquet or an hf:// id"
_PLAIN = ("split", "subset", "encoding", "separator", "tars", "kind", "codec", "time_unit")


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


def _columns(arguments: list[str]) -> dict[str, str]:
    # A column's name can hold a comma.
    pairs = [pair for argument in arguments for pair in re.split(r",\s*(?=[^,=]*=)", argument)]
    return {role.strip(): name for role, name in named_values("--columns", pairs, "text=Words").items()}


def source_of(arguments: argparse.Namespace, path: str) -> str | dict[str, Any]:
    """`path` as DATA: alone if no flag was given."""
    settings = {name: getattr(arguments, name) for name in (*_PLAIN, "allow_commands")}
    given = {
        name: value for name, value in (settings | {"columns": _columns(arguments.columns)}).items() if value
    }
    return {"path": path} | given if given else path
