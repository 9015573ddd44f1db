"""The `nemo-like` command. Each subcommand parses, calls the Python function of its name, and prints."""

import argparse
import atexit
import gc
import io
import os
import sys
from collections.abc import Sequence
from typing import Any

from nemo_like import __version__
from nemo_like.cli import align, check, evaluate, export, serve, shard, train, transcribe, view
from nemo_like.cli.allocator import keep_freed_memory
from nemo_like.errors import InputError
from nemo_like.logging import printable

_COMMANDS = (train, transcribe, evaluate, export, serve, check, align, shard, view)


class _Once(argparse.Action):
    """Stores a flag's value. argparse's own action would drop the first of two."""

    is_given = False

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, value: Any, flag: Any = None
    ) -> None:
        if flag and self.is_given and (earlier := getattr(namespace, self.dest)) != value:
            parser.error(printable(f"{flag} is given twice, as {earlier} and {value}. Give it once."))
        self.is_given = True
        setattr(namespace, self.dest, value)


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="nemo-like",
        description="Fine-tune and run speech-to-text models on your own recordings.",
        epilog="Exit codes: 0 done; 1 finished, but some inputs failed; 2 the request cannot be carried out.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"nemo-like {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        name = command.__name__.rpartition(".")[2]
        # No abbreviations: a flag added later would make them ambiguous, and break scripts.
        subparser = subparsers.add_parser(
            name, help=command.__doc__, description=command.__doc__, allow_abbrev=False
        )
        subparser.register("action", None, _Once)
        subparser.set_defaults(run=command.run)
        command.add_arguments(subparser)
        if arguments[:1] == [name]:
            # Lets inputs and settings come after flags too, which argparse refuses through a subparser.
            return subparser.parse_intermixed_args(arguments[1:])
    return parser.parse_args(arguments)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(list(sys.argv[1:] if argv is None else argv))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    keep_freed_memory()
    # Python's last collections would spend half a second on torch's objects.
    atexit.register(gc.freeze)
    try:
        return arguments.run(arguments)
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (InputError, OSError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
