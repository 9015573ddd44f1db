"""What an export and its check found, in words. `findings` go into the model card too, so hold no path."""

import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from nemo_like.logging import clock, counted

# Two runtimes cut and search a recording differently, so smaller gaps say nothing about the export.
_WORSE_POINTS, _MUCH_DRIFT = 1.0, 20.0
_NUM_SHOWN, _MAX_SHOWN_CHARS = 3, 200


def _subject(figures: Mapping[str, Any], noun: str) -> str:
    count, length = figures["count"], clock(figures["seconds"])
    return {
        "bundled": "the bundled clip",
        "rows": f"{counted(count, noun)} ({length})",
        "starts": f"the start of {counted(count, 'recording')} ({length})",
        "joined": f"a recording joined from the clips ({length})",
    }[figures["from"]]


def _rates(figures: Mapping[str, Any], runtime: str) -> str:
    if figures["our_wer"] is None:
        return f"with no references, {figures['drift']:.2f}% of the words differ from nemo_like's"
    return f"WER {figures['their_wer']:.2f}% in {runtime}, {figures['our_wer']:.2f}% in nemo_like"


def _decline(figures: Mapping[str, Any]) -> str | None:
    if figures["our_wer"] is None:
        return "may be worse" if figures["from"] != "bundled" and figures["drift"] > _MUCH_DRIFT else None
    return "is worse" if figures["their_wer"] > figures["our_wer"] + _WORSE_POINTS else None


def findings(report: Mapping[str, Any]) -> Iterator[str]:
    runtime = report["runtime"]
    for ours, theirs in report["language_codes"].items():
        yield f"In {runtime}, ask for {ours} as language={theirs!r}. That code's own language is left out."
    if (clips := report.get("clips")) is None:
        return
    yield (
        f"Compared with {report['runtime_title']} on {_subject(clips, 'clip')}: "
        f"the same greedy text for {clips['same']} of {clips['count']}."
    )
    if clips["same_if_padded"]:
        yield (
            f"{clips['same_if_padded']} more had the same text once padded with silence, since {runtime} "
            f"fills its window otherwise: `{report['padding']}`"
        )
    if clips["our_wer"] is not None:
        yield f"On those clips: {_rates(clips, runtime)}."
    if "count" in (recordings := report.get("recordings", {})):
        subject = _subject(recordings, "long recording")
        yield f"With the defaults of {runtime}, on {subject}: {_rates(recordings, runtime)}."


def cautions(report: Mapping[str, Any]) -> Iterator[str]:
    runtime, clips, recordings = report["runtime"], report.get("clips"), report.get("recordings", {})
    if "error" in report:
        yield f"the export is written, but it did not run in {report['runtime_title']} ({report['error']})."
    if clips is not None and (differences := clips["differences"]):
        yield f"{runtime} gave another text than ours for {counted(len(differences), 'clip')}."
        for difference in differences[:_NUM_SHOWN]:
            ours, theirs = (difference[side][:_MAX_SHOWN_CHARS] for side in ("ours", "theirs"))
            yield f"{difference['where']}: we wrote {ours!r}, and {runtime} {theirs!r}."
    if clips is not None and (decline := _decline(clips)):
        remedy = " Pad short clips with silence, as shown." if clips["same_if_padded"] else ""
        yield f"the model {decline} on clips in {runtime}: {_rates(clips, runtime)}.{remedy}"
    if "error" in recordings:
        yield f"long recordings could not be scored in {runtime} ({recordings['error']})."
    elif recordings and (decline := _decline(recordings)):
        remedy = (
            " Training with recipe=adapt and data.replay keeps what that needs."
            if report["is_tuned_whisper"]
            else ""
        )
        yield (
            f"the model {decline} on long recordings with the defaults of {runtime}: "
            f"{_rates(recordings, runtime)}.{remedy}"
        )


def _indented(program: str) -> list[str]:
    return textwrap.indent(program, "  ").split("\n")


def describe(report: Mapping[str, Any]) -> Iterator[str]:
    yield f"Wrote {report['path']}. Load it with:"
    yield from _indented(report["example"])
    if "clips" in report:
        yield "That call was run for this check."
    else:
        yield f"Could not compare it with ours: {report.get('skipped', 'that call failed.')}"
    yield from findings(report)
    if "call" in (recordings := report.get("recordings", {})):
        yield from _indented(recordings["call"])
    elif not recordings and report.get("clips", {}).get("from") == "rows":
        yield "No long recording was scored: the data has none, and too few clips to join into one."
