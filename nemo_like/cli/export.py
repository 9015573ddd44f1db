"""Write a model for another runtime, and check it there."""

import argparse
from typing import Any

import nemo_like
from nemo_like.cli import options
from nemo_like.logging import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("out", metavar="OUT", help="a new or empty folder, or a new .nemo, .bin or .pt file")
    parser.add_argument(
        "--to",
        required=True,
        choices=(
            "transformers",
            "ctranslate2",
            "faster-whisper",
            "whisper.cpp",
            "openai",
            "nemo",
            "onnx",
        ),
        help="the runtime; faster-whisper is another name for ctranslate2",
    )
    parser.add_argument(
        "--quantize",
        choices=("q8_0", "q5_0", "int8"),
        help="smaller weights: q8_0 or q5_0 for whisper.cpp, int8 for onnx",
    )
    checking = parser.add_mutually_exclusive_group()
    checking.add_argument("--check", metavar="DATA", help="speech to compare on (default: one bundled clip)")
    checking.add_argument("--no-check", action="store_true", help="do not load the export in its runtime")
    parser.add_argument("--language", metavar="CODE", help="for the check (default: the row's, or detected)")
    parser.add_argument("--device", help="for the check: cpu (the default), cuda or cuda:N")
    parser.add_argument("--push", metavar="REPO", help="upload to this Hugging Face repository, as private")
    parser.add_argument("--public", action="store_true", help="let --push make or use a public repository")
    options.add_overwrite(parser)
    parser.add_argument("--quiet", action="store_true", help="show no progress")


def run(arguments: argparse.Namespace) -> int:
    from nemo_like.export.report import describe

    outcome: dict[str, Any] = {}

    def show(report: dict[str, Any]) -> None:
        outcome.update(report)
        print("\n".join(map(printable, describe(report))), flush=True)

    keywords = options.keywords(arguments, nemo_like.export)
    if arguments.no_check:
        keywords["check"] = False
    nemo_like.export(arguments.model, arguments.out, on_report=show, **keywords)
    return int("error" in outcome)
