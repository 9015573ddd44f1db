"""Browse, hear and mend a data set in the browser, and see a model's mistakes."""

import argparse
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import nemo_like
from nemo_like.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", nargs="+", metavar="DATA", help=options.DATA_HELP)
    parser.add_argument(
        "--edits", metavar="FILE", help="where edits are kept (default: under ~/.local/share)"
    )
    parser.add_argument("--output", metavar="FOLDER", help="for mended manifests (default: here)")

    group = parser.add_argument_group("mistakes", "Give two models or results files to compare them.")
    # One list, since their order says which is the earlier.
    both: dict[str, Any] = {"action": "append", "dest": "compared", "default": []}
    group.add_argument("--model", metavar="MODEL", help="transcribe the rows with this model", **both)
    group.add_argument("--results", metavar="FILE", help="a file written by evaluate --output", **both)
    group.add_argument("--language", metavar="CODE", help="what is spoken (default: the row's, or detected)")
    group.add_argument("--normalizer", help="auto, english, basic or none, as in evaluate")
    group.add_argument("--beam", type=int, metavar="N", help="beam width (default: 1, greedy)")
    group.add_argument("--device", help="auto, cpu, cuda or cuda:N")
    group.add_argument(
        "--augment",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an augmentation to hear, such as reverb_share=1; repeatable (default: the run's own)",
    )

    group = parser.add_argument_group("address")
    group.add_argument("--port", type=int, metavar="N", help="default: the first that is free from 7860")
    group.add_argument("--host", help="any but this machine's own needs a password")
    group.add_argument("--password", help="or set NEMO_LIKE_VIEWER_PASSWORD, which other users cannot see")
    options.add_source(parser)


def run(arguments: argparse.Namespace) -> int:
    data = [options.source_of(arguments, path) for path in arguments.data]
    augment = options.named_values("--augment", arguments.augment, "speed_change=0.1")
    keywords = options.keywords(arguments, nemo_like.view)
    keywords.update(model=arguments.compared, augment=augment)
    with _ending_as_on_ctrl_c(), suppress(KeyboardInterrupt):
        nemo_like.view(data, **keywords)
    return 0


@contextmanager
def _ending_as_on_ctrl_c() -> Iterator[None]:
    """`kill` and a closed terminal then remove the viewer's temporary files too."""
    endings = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    is_main = threading.current_thread() is threading.main_thread()
    taken = [ending for ending in endings if is_main and signal.getsignal(ending) == signal.SIG_DFL]
    for ending in taken:
        signal.signal(ending, signal.default_int_handler)
    try:
        yield
    finally:
        for ending in taken:
            signal.signal(ending, signal.SIG_DFL)
