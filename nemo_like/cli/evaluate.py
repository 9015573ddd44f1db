"""Measure a model's error rates, and show its worst mistakes."""

import argparse
from collections.abc import Iterator
from typing import Any

import nemo_like
from nemo_like.cli import options
from nemo_like.errors import InputError
from nemo_like.files import to_json
from nemo_like.logging import clock, counted, printable

_NUM_TERMS_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("data", metavar="DATA", help=options.DATA_HELP)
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
    data = options.source_of(arguments, arguments.data)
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
    return 1 if scores["num_failed"] else 0


def _show(arguments: argparse.Namespace, scores: dict[str, Any]) -> None:
    print(to_json(scores) if arguments.json else "\n".join(map(printable, _describe(scores))), flush=True)


def _describe(scores: dict[str, Any]) -> Iterator[str]:
    if not scores["num_utterances"]:
        yield f"Nothing was scored: {counted(scores['num_failed'], 'row')} failed."
        return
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
    yield (
        f"{counted(scores['num_utterances'], 'utterance')}, {clock(scores['audio_seconds'])} of audio, "
        f"at {scores['rtfx']:.1f} times real time."
    )
    if scores["num_failed"]:
        yield f"{counted(scores['num_failed'], 'row')} failed, and the rates leave them out."
    if scores["num_truncated"]:
        yield f"{counted(scores['num_truncated'], 'transcript')} stopped at the model's token limit."
    if scores["worst"]:
        yield ""
        yield "Worst utterances, with [-reference-]{+prediction+}:"
    for utterance in scores["worst"]:
        yield f"  {utterance['where']}: {counted(utterance['errors'], 'error')}"
        yield f"    {utterance['diff']}"


def _describe_terms(terms: dict[str, Any]) -> Iterator[str]:
    if not terms["num_occurrences"]:
        yield "Terms    none of them is in the references"
        return
    yield (
        f"Terms    {terms['error_rate']:6.2f}%  {terms['num_missed']} of {terms['num_occurrences']} missed, "
        f"{terms['num_false_alarms']} written where not spoken"
    )
    missed = terms["missed"][:_NUM_TERMS_SHOWN]
    if missed:
        yield " " * 18 + ", ".join(f"{t['term']} {t['num_missed']}/{t['num_occurrences']}" for t in missed)
