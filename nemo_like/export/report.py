"""An export's report in words: what the command prints, what the model card keeps, and the warnings."""

import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from nemo_like.logging import clock, counted

# Two runtimes cut and search a recording differently, so smaller gaps say nothing about the export.
_WORSE_POINTS, _MUCH_DRIFT = 1.0, 20.0
# Another runtime's beams and second tries often gain a point or two.
_BETTER_POINTS = 3.0
# Timings differ by less than this ratio by chance.
_FASTER = 1.2
_NUM_SHOWN, _MAX_SHOWN_CHARS = 3, 200


def describe(report: Mapping[str, Any]) -> Iterator[str]:
    """The lines to print after an export."""
    yield f"Wrote {report['path']}. Load it with:"
    yield from _indented(report["example"])
    if "clips" in report:
        yield "That call was run for this check."
    else:
        yield f"Could not compare it with ours: {report.get('skipped', 'that call failed.')}"
    yield from findings(report)
    recordings, is_on_data = report.get("recordings", {}), report.get("clips", {}).get("from") == "rows"
    if "call" in recordings:
        yield from _indented(recordings["call"])
    elif not recordings and is_on_data and report["takes_long_recordings"]:
        yield "No long recording was scored: the data has none, and too few clips to join into one."


def findings(report: Mapping[str, Any]) -> Iterator[str]:
    """What the check found. These go into the model card too, so they hold no path."""
    runtime = report["runtime"]
    for ours, theirs in report["language_codes"].items():
        lost = " That code's own language is left out." * (theirs in report["languages_left_out"])
        yield f"In {runtime}, ask for {ours} as language={theirs!r}.{lost}"
    yield from report["notes"]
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
    if clips["differences"] and report["precision"] != "fp32":
        yield f"Some texts differ since {report['precision']} rounds: {clips['drift']:.2f}% of the words."
    if clips["our_wer"] is not None:
        yield f"On those clips: {_rates(clips, runtime)}."
    if "count" in (cost := report.get("quantizing", {})):
        yield _cost(cost, clips, report["precision"])
    if "speedup" in clips:
        outcome = "keeps" if clips["speedup"] >= _FASTER else "does not keep"
        yield (
            f"The model {outcome} its short window's speed in {runtime}: that call was "
            f"{clips['speedup']:.1f} times as fast as with the full window."
        )
    if "count" in (recordings := report.get("recordings", {})):
        subject = _subject(recordings, "long recording")
        yield f"With the defaults of {runtime}, on {subject}: {_rates(recordings, runtime)}."


def _cost(cost: Mapping[str, Any], clips: Mapping[str, Any], precision: str) -> str:
    sizes = f"from {cost['bytes_before'] / 1e6:,.1f} MB to {cost['bytes_after'] / 1e6:,.1f} MB"
    changed = f"changed the text of {cost['num_changed']} of {counted(cost['count'], 'clip')}"
    if cost["wer_before"] is None:
        effect = "Give --check DATA with text to see its cost in WER."
    else:
        before, after = cost["wer_before"], clips["their_wer"]
        effect = f"WER went from {before:.2f}% to {after:.2f}% ({after - before:+.2f} points)."
    return f"Quantising {cost['from']} to {precision} took it {sizes}, and {changed}. {effect}"


def cautions(report: Mapping[str, Any]) -> Iterator[str]:
    """The warnings that the report calls for."""
    runtime, recordings = report["runtime"], report.get("recordings", {})
    if "error" in report:
        yield f"the export is written, but it did not run in {report['runtime_title']} ({report['error']})."
    if "clips" in report:
        yield from _clip_cautions(report)
    if "error" in (cost := report.get("quantizing", {})):
        yield f"the cost of quantising could not be measured ({cost['error']})."
    if "error" in recordings:
        yield f"long recordings could not be scored in {runtime} ({recordings['error']})."
    elif recordings:
        remedy = (
            " Training with recipe=adapt and data.replay keeps what that needs." * report["is_tuned_whisper"]
        )
        yield from _gap(recordings, "long recordings", runtime, f"with the defaults of {runtime}", remedy)


def _clip_cautions(report: Mapping[str, Any]) -> Iterator[str]:
    runtime, clips = report["runtime"], report["clips"]
    # Rounded weights turn close calls the other way, so only many differences mean that something is wrong.
    if (differences := clips["differences"]) and (
        report["precision"] == "fp32" or clips["drift"] > _MUCH_DRIFT
    ):
        yield f"{runtime} gave another text than ours for {counted(len(differences), 'clip')}."
        for difference in differences[:_NUM_SHOWN]:
            ours, theirs = (difference[side][:_MAX_SHOWN_CHARS] for side in ("ours", "theirs"))
            yield f"{difference['where']}: we wrote {ours!r}, and {runtime} {theirs!r}."
    remedy = " Pad short clips with silence, as shown." if clips["same_if_padded"] else ""
    before = report.get("quantizing", {}).get("wer_before")
    if before is not None and clips["their_wer"] > before + _WORSE_POINTS:
        remedy += f" Without --quantize it scores {before:.2f}%."
    yield from _gap(clips, "clips", runtime, f"in {runtime}", remedy)


def _gap(figures: Mapping[str, Any], subject: str, runtime: str, there: str, remedy: str) -> Iterator[str]:
    """A warning if either side is much worse than the other. `remedy` is for when the runtime is."""
    ours, theirs, rates = figures["our_wer"], figures["their_wer"], _rates(figures, runtime)
    if ours is None:
        if figures["from"] != "bundled" and figures["drift"] > _MUCH_DRIFT:
            yield f"the model may be worse on {subject} {there}, or in nemo_like: {rates}.{remedy}"
    elif theirs > ours + _WORSE_POINTS:
        yield f"the model is worse on {subject} {there}: {rates}.{remedy}"
    elif ours > theirs + _BETTER_POINTS:
        yield (
            f"the model is worse on {subject} in nemo_like than {there}: {rates}. "
            "`nemo-like evaluate` shows the worst rows, and another --window or --beam may mend them."
        )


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


def _indented(program: str) -> list[str]:
    return textwrap.indent(program, "  ").split("\n")
