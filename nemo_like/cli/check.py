"""Decode every row of a data set, and say what is wrong with it."""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nemo_like
from nemo_like.cli import options
from nemo_like.files import to_json
from nemo_like.logging import clock, counted, printable

_NUM_SHOWN = {"error": 10, "warning": 3}
_NUM_NAMES_SHOWN = 8
_NUM_RANKED_SHOWN = 10
_NAME_WIDTH, _BAR_WIDTH = 20, 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=options.DATA_HELP)
    parser.add_argument(
        "--model", help="also check lengths and languages for it, and rank the rows whose text fits least"
    )
    parser.add_argument("--against", metavar="DATA", help="name audio, speakers and sentences shared with it")
    parser.add_argument("--against-split", metavar="NAME", help="its split (default: test)")
    parser.add_argument("--output", metavar="FILE", help="write the rows that have no error, as a manifest")
    parser.add_argument("--json", action="store_true", help="print one JSON object, with every finding")
    parser.add_argument("--language", metavar="CODE", help="what is spoken (default: each row's own)")
    parser.add_argument("--device", help="for the model: auto, cpu, cuda or cuda:N")
    options.add_overwrite(parser)
    options.add_source(parser)


def run(arguments: argparse.Namespace) -> int:
    keywords = options.keywords(arguments, nemo_like.check)
    keywords["against"] = _against(arguments)
    report = nemo_like.check(options.source_of(arguments, arguments.data), arguments.model, **keywords)
    print(to_json(report) if arguments.json else "\n".join(map(printable, _describe(report))), flush=True)
    return 1 if report["num_errors"] else 0


def _against(arguments: argparse.Namespace) -> dict[str, Any] | None:
    if arguments.against is None:
        return None
    other = {"codec": arguments.codec, "allow_commands": arguments.allow_commands}
    # Flags that describe one kind of file hold for another of its kind.
    given = options.source_of(arguments, arguments.against)
    is_same_kind = Path(arguments.against).suffix.lower() == Path(arguments.data).suffix.lower()
    if isinstance(given, dict) and is_same_kind:
        other = given | {"tars": None}
    return other | {"path": arguments.against, "split": arguments.against_split}


def _describe(report: dict[str, Any]) -> Iterator[str]:
    if report["durations"]:
        yield from _describe_totals("Language", report["languages"])
        yield from _describe_totals("Speaker", report["speakers"])
        yield from _describe_lengths(report)
    if ranked := [entry for entry in report.get("least_fitting", ())[:_NUM_RANKED_SHOWN] if entry["misfit"]]:
        yield "Rows whose text least fits their audio:"
        for entry in ranked:
            yield f"  {entry['where']}: misfit {entry['misfit']:.2f}"
            yield f"    text:  {entry['text']}"
            yield f"    heard: {entry['pred_text']}"
        yield ""
    yield from _describe_findings(report["findings"])
    yield (
        f"{counted(report['num_rows'], 'row')}, {clock(3600 * report['hours'])} of audio: "
        f"{counted(report['num_errors'], 'error')}, {counted(report['num_warnings'], 'warning')}. "
        f"Good rows: {report['num_good_rows']:,}."
    )


def _describe_totals(title: str, totals: dict[str, Any]) -> Iterator[str]:
    yield f"{title:{_NAME_WIDTH + 2}} {'rows':>9} {'hours':>9}"
    items = list(totals.items())
    if len(items) > _NUM_NAMES_SHOWN + 1:
        rest = [total for _, total in items[_NUM_NAMES_SHOWN:]]
        summed = {key: sum(total[key] for total in rest) for key in ("num_rows", "hours")}
        items[_NUM_NAMES_SHOWN:] = [(f"{len(rest):,} more", summed)]
    for name, total in items:
        yield f"  {name[:_NAME_WIDTH]:{_NAME_WIDTH}} {total['num_rows']:9,} {total['hours']:9.3f}"
    yield ""


def _describe_lengths(report: dict[str, Any]) -> Iterator[str]:
    yield f"{'Seconds':{_NAME_WIDTH + 2}} {'rows':>9}"
    most = max(item["num_rows"] for item in report["durations"])
    for item in report["durations"]:
        span = f"over {item['from']}" if item["to"] is None else f"{item['from']} to {item['to']}"
        bar = "#" * -(-_BAR_WIDTH * item["num_rows"] // most)
        yield f"  {span:{_NAME_WIDTH}} {item['num_rows']:9,}  {bar}".rstrip()
    if report["padding"] is not None:
        yield f"Expected padding: {report['padding']:.1f}% of the audio in a batch."
    yield ""


def _describe_findings(findings: list[dict[str, Any]]) -> Iterator[str]:
    groups = defaultdict(list)
    for found in findings:
        groups[found["severity"], found["kind"]].append(found)
    # Errors come last, where the eye is when the command ends.
    for (severity, kind), group in sorted(groups.items(), key=lambda item: item[0][0] == "error"):
        yield f"{severity}: {kind}, {counted(len(group), 'row')}"
        for found in group[: _NUM_SHOWN[severity]]:
            name = found["audio_filepath"]
            is_named = name is None or name in found["where"] or name in found["message"]
            yield f"  {found['where']}{'' if is_named else f' ({name})'}: {found['message']}"
        if len(group) > _NUM_SHOWN[severity]:
            yield f"  and {len(group) - _NUM_SHOWN[severity]:,} more, which --json lists."
        yield ""
