"""Answer OpenAI's audio API over HTTP, so that its clients need only another URL."""

import argparse

import nemo_like
from nemo_like.cli import options
from nemo_like.serve.limits import Limits


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    group = parser.add_argument_group("address")
    group.add_argument("--port", type=int, metavar="N", help="default: 8000; 0 takes any that is free")
    group.add_argument("--host", help="default: 127.0.0.1; any but this machine's own needs an API key")
    group.add_argument(
        "--api-key-file",
        metavar="FILE",
        help="holds the key that clients must send; or set NEMO_LIKE_API_KEY",
    )

    group = parser.add_argument_group("limits")
    group.add_argument(
        "--max-upload-mb", type=float, metavar="MB", help=f"413 past it (default: {Limits.max_upload_mb})"
    )
    group.add_argument(
        "--max-audio-seconds",
        type=float,
        metavar="S",
        help=f"413 past it (default: {Limits.max_audio_seconds})",
    )
    group.add_argument(
        "--max-queue",
        type=int,
        metavar="N",
        help=f"requests at once; 429 past it (default: {Limits.max_queue})",
    )
    options.add_decoding(parser)


def run(arguments: argparse.Namespace) -> int:
    nemo_like.serve(arguments.model, **options.decoding_keywords(arguments, nemo_like.serve))
    return 0
