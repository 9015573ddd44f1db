"""Write a model for another runtime."""

import argparse

import nemo_like
from nemo_like.cli import options
from nemo_like.progress import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("out", metavar="OUT", help="a new or empty folder")
    parser.add_argument("--to", required=True, choices=("transformers",), help="the runtime")


def run(arguments: argparse.Namespace) -> int:
    folder = nemo_like.export(arguments.model, arguments.out, to=arguments.to)
    print(printable(f"Wrote {folder}. Load it with:"))
    print(printable(f"  transformers.pipeline('automatic-speech-recognition', model={str(folder)!r})"))
    return 0
