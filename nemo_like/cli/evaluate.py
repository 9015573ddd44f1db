"""Measure a model's error rates, show its worst mistakes, or compare it with another."""

import argparse
import heapq
from collections.abc import Iterator
from typing import Any

import nemo_like
from nemo_like.cli import options
from nemo_like.errors import InputError
from nemo_like.files import to_json
from nemo_like.logging import clock, counted, printable
from nemo_like.training.table import Table

_NUM_TERMS_SHOWN, _NUM_ROWS_SHOWN, _NUM_GROUPS_SHOWN = 10, 3, 100
_MAX_NAME_CHARS = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, also="; or a file of results, from --output")
    parser.add_argument(
        "data", metavar="DATA", nargs="*", help=f"{options.DATA_HELP}. A file of results needs none."
    )
    parser.add_argument(
        "--against", metavar="OTHER", help="another model or file of results, to compare with row by row"
    )
    parser.add_argument(
        "--by", metavar="COLUMN", help="also score each speaker, language, source, duration or any field"
    )
    parser.add_argument("--output", metavar="FILE", help="also write each row's result, as JSON Lines")
    parser.add_argument("--json", action="store_true", help="print the figures as one JSON object")
    parser.add_argument(
        "--terms", metavar="FILE", help="also score these words and phrases, one on each line"
    )
    parser.add_argument(
        "--normalizer",
        help="auto (any way to write the same speech is right), english (Whisper's, as in papers), "
        "basic (lower case, no punctuation) or none",
    )
    options.add_overwrite(parser)
    options.add_decoding(parser)
    options.add_source(parser)


def run(arguments: argparse.Namespace) -> int:
    data = [options.source_of(arguments, path) for path in arguments.data]
    keywords = options.decoding_keywords(arguments, nemo_like.evaluate)
    options.share_rows()
    try:
        scores = nemo_like.evaluate(arguments.model, data, distributed=True, **keywords)
    except InputError as error:
        if error.result is not None:  # The output could not be written, but the scores are not lost.
            _show(arguments, error.result)
        raise
    if not options.prints_results():
        return 0
    _show(arguments, scores)
    is_unpaired = "against" in scores and scores["against"]["num_only_after"]
    return 1 if scores["num_failed"] or is_unpaired else 0


def _show(arguments: argparse.Namespace, scores: dict[str, Any]) -> None:
    lines = [to_json(scores)] if arguments.json else map(printable, _describe(arguments, scores))
    print("\n".join(lines), flush=True)


def _describe(arguments: argparse.Namespace, scores: dict[str, Any]) -> Iterator[str]:
    if not scores["num_utterances"]:
        yield f"Nothing was scored: {counted(scores['num_failed'], 'row')} failed."
        return
    if count := scores["num_teacher_labels"]:
        yield f"The references of {counted(count, 'row')} are a teacher's labels, which nobody has corrected."
        yield "On those, the rates below are disagreement with the teacher, and not errors."
    yield from _describe_scores(scores)
    if "by" in scores:
        yield ""
        yield from _describe_groups(arguments.by, scores["by"], is_compared="against" in scores)
    if "against" in scores:
        yield ""
        yield from _describe_comparison(arguments.model, arguments.against, scores["against"])
    elif scores["worst"]:
        yield ""
        yield "Worst utterances, with [-reference-]{+prediction+}:"
        for utterance in scores["worst"]:
            yield f"  {utterance['where']}: {counted(utterance['errors'], 'error')}"
            yield f"    {utterance['diff']}"


def _describe_scores(scores: dict[str, Any]) -> Iterator[str]:
    from nemo_like.text.intervals import ENOUGH_TO_RESAMPLE  # It loads numpy, which --help must not.

    for label, key in (("WER", "wer"), ("CER", "cer"), ("Raw WER", "raw_wer")):
        if key in scores:
            low, high = scores[f"{key}_interval"]
            note = "; case and punctuation count" if key == "raw_wer" else ""
            yield f"{label:8} {scores[key]:6.2f}%  95% interval {low:.2f} to {high:.2f}{note}"
    if "bleu" in scores:
        translations = counted(scores["num_translations"], "translation")
        yield f"BLEU     {scores['bleu']:6.2f}   over {translations}, tokenised by {scores['bleu_tokenizer']}"
        yield f"chrF     {scores['chrf']:6.2f}"
    if "terms" in scores:
        yield from _describe_terms(scores["terms"])
    yield ""
    edits = ", ".join(counted(scores[f"{kind}s"], kind) for kind in ("substitution", "deletion", "insertion"))
    yield f"{edits} in {counted(scores['num_words'], 'word')}. Normaliser: {scores['normalizer']}."
    sizes = counted(scores["num_utterances"], "utterance")
    sizes += f" by {counted(scores['num_speakers'], 'speaker')}" if scores["num_speakers"] else ""
    sizes += f", {clock(scores['audio_seconds'])} of audio" if scores["audio_seconds"] else ""
    yield f"{sizes}." if scores["rtfx"] is None else f"{sizes}, at {scores['rtfx']:.1f} times real time."
    if 0 < scores["num_speakers"] < ENOUGH_TO_RESAMPLE and "against" not in scores:
        yield "With so few speakers, the intervals say little about other voices."
    if scores["num_failed"]:
        why = f" ({missing:,} for want of a saved result)" if (missing := scores.get("num_missing")) else ""
        yield f"{counted(scores['num_failed'], 'row')} failed{why}, and the rates leave them out."
    if scores["num_truncated"]:
        yield f"{counted(scores['num_truncated'], 'transcript')} stopped at the model's token limit."


def _describe_groups(column: str, groups: dict[str, dict[str, Any]], *, is_compared: bool) -> Iterator[str]:
    has_bleu = any("bleu" in group for group in groups.values())
    header = [printable(column).lstrip(">"), ">Rows", ">Words", ">WER", "95% interval", ">CER"]
    header += [">BLEU"] * has_bleu + [">Other's WER", ">Difference", "95% interval", "Verdict"] * is_compared
    shown = set(heapq.nlargest(_NUM_GROUPS_SHOWN, groups, key=lambda name: groups[name]["errors"]))
    rows = []
    for name, group in ((name, group) for name, group in groups.items() if name in shown):
        row = [printable(name if len(name) <= _MAX_NAME_CHARS else f"…{name[-_MAX_NAME_CHARS:]}")]
        row += [f"{group['num_utterances']:,}", f"{group['num_words']:,}", f"{group['wer']:.2f}%"]
        row += ["{:.1f} to {:.1f}".format(*group["wer_interval"]), f"{group['cer']:.2f}%"]
        row += [f"{group['bleu']:.2f}" if "bleu" in group else ""] * has_bleu
        if is_compared and (found := group["against"])["num_utterances"]:
            row += [f"{found['wer']:.2f}%", f"{found['difference']:+.2f}"]
            row += ["{:+.1f} to {:+.1f}".format(*found["difference_interval"]), found["verdict"]]
        rows.append(row + [""] * (len(header) - len(row)))
    yield from Table("", header, rows).lines()
    if is_compared and any(g["against"]["num_utterances"] < g["num_utterances"] for g in groups.values()):
        yield "The other's WER and the difference are over only the rows that both finished."
    if len(groups) > len(shown):
        yield f"These are the {len(shown)} of {len(groups):,} groups with the most errors. --json has all."


def _describe_comparison(model: str, other: str, found: dict[str, Any]) -> Iterator[str]:
    from nemo_like.text.comparison import amount, conclusion  # It loads the scorer, which --help must not.

    yield f"From {other} (before) to {model} (after):"
    yield conclusion(found)
    for side, name in (("before", other), ("after", model)):
        if count := found[f"num_only_{side}"]:
            yield f"That leaves out {counted(count, 'row')} which only {name} finished."
    if not found["num_utterances"]:
        return
    interval = "{:+.2f} to {:+.2f}".format(*found["cer_difference_interval"])
    yield f"CER      {found['cer_difference']:+6.2f}   from {found['cer']:.2f}%, 95% interval {interval}"
    for label, key in (("BLEU", "bleu"), ("chrF", "chrf")) if "bleu" in found else ():
        yield f"{label:8} {found[f'{key}_difference']:+6.2f}   from {found[key]:.2f}"
    if (terms := found.get("terms")) and terms["num_occurrences"]:
        yield f"Terms    before, {_term_counts(terms)}"
    for kind in ("mended", "broken"):
        changed = found[kind]
        if changed["num_rows"] or changed["num_words"]:
            yield ""
            yield f"{kind.title()}: {amount(changed)}"
        if changed["words"]:
            yield "  " + ", ".join(f"{word['word']} {word['count']}" for word in changed["words"])
        for row in changed["rows"][:_NUM_ROWS_SHOWN]:
            yield f"  {row['where']}: {counted(row['errors_before'], 'error')} to {row['errors_after']}"
            yield from (f"    {side + ':':8}{row[f'diff_{side}']}" for side in ("before", "after"))


def _term_counts(terms: dict[str, Any]) -> str:
    return (
        f"{terms['num_missed']} of {terms['num_occurrences']} missed, "
        f"{terms['num_false_alarms']} written where not spoken"
    )


def _describe_terms(terms: dict[str, Any]) -> Iterator[str]:
    if not terms["num_occurrences"]:
        yield "Terms    none of them is in the references"
        return
    yield f"Terms    {terms['error_rate']:6.2f}%  {_term_counts(terms)}"
    missed = terms["missed"][:_NUM_TERMS_SHOWN]
    if missed:
        yield " " * 18 + ", ".join(f"{t['term']} {t['num_missed']}/{t['num_occurrences']}" for t in missed)
