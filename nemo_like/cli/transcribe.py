"""Transcribe files, folders or manifests."""

import argparse

import nemo_like
from nemo_like.cli import options
from nemo_like.progress import counted, notice


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="a media file, a folder or a manifest")
    parser.add_argument(
        "--format", choices=("txt", "jsonl"), help="default: txt, or jsonl for a .jsonl output"
    )
    parser.add_argument("--output", metavar="PATH", help="write to this file instead of standard output")
    options.add_decoding(parser)


def run(arguments: argparse.Namespace) -> int:
    from nemo_like.inference.results import format_lines

    results = nemo_like.transcribe(
        arguments.model,
        arguments.inputs,
        format=arguments.format,
        output=arguments.output,
        **options.decoding_settings(arguments),
    )
    num_failed = sum("error" in result for result in results)
    if arguments.output is None:
        for line in format_lines(results, arguments.format or "txt"):
            print(line, flush=True)
    else:
        notice(f"Wrote {counted(len(results) - num_failed, 'transcript')} to {arguments.output}.")
    if num_failed:
        notice(f"{num_failed} of {counted(len(results), 'input')} failed.")
    return 1 if num_failed else 0
