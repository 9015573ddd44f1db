"""Turn long recordings with untimed transcripts into a training manifest."""

import argparse
from collections.abc import Iterator
from typing import Any

import nemo_like
from nemo_like.cli import options
from nemo_like.files import to_json
from nemo_like.logging import clock, counted, printable

_MAX_QUOTE = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("data", metavar="DATA", help="a manifest, or audio with a .txt file beside each file")
    parser.add_argument("out", metavar="OUT", help="the manifest to write, such as train.jsonl")
    parser.add_argument("--max-seconds", type=float, metavar="S", help="the longest window (default: 20)")
    parser.add_argument("--json", action="store_true", help="print the report as one JSON object")
    options.add_overwrite(parser)
    options.add_decoding(parser, aligning=True)
    options.add_source(parser)


def run(arguments: argparse.Namespace) -> int:
    data = options.source_of(arguments, arguments.data)
    keywords = options.decoding_keywords(arguments, nemo_like.align)
    options.share_rows()
    report = nemo_like.align(arguments.model, data, arguments.out, distributed=True, **keywords)
    if options.prints_results():
        lines = [to_json(report)] if arguments.json else map(printable, _describe(report, arguments.out))
        print(*lines, sep="\n", flush=True)
    return 1 if report["num_failed"] else 0


def _describe(report: dict[str, Any], out: str) -> Iterator[str]:
    for span in report["dropped"]:
        yield f"Dropped {clock(span['start'])} to {clock(span['end'])} of {span['where']}: {span['reason']}"
        yield from (f"  {side + ':':6} {_quoted(span[side])}" for side in ("text", "heard") if span[side])
    if report["num_windows"]:
        yield (
            f"Kept {report['kept_hours']:.3f} of {report['audio_hours']:.3f} hours "
            f"({report['kept_percent']:.1f}%) in {counted(report['num_windows'], 'window')}, "
            f"and dropped {counted(len(report['dropped']), 'span')}. Wrote {out}."
        )
    else:
        yield f"Nothing was kept, so {out} was not written."
    if report["num_failed"]:
        yield f"{report['num_failed']} of {counted(report['num_recordings'], 'recording')} gave nothing."


def _quoted(text: str) -> str:
    return text if len(text) <= _MAX_QUOTE else f"{text[: _MAX_QUOTE // 2]} ... {text[-_MAX_QUOTE // 2 :]}"
