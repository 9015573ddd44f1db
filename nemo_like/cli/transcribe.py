"""Transcribe files, folders or manifests."""

import argparse
from collections.abc import Iterator
from typing import Any

import nemo_like
from nemo_like.cli import options
from nemo_like.errors import InputError
from nemo_like.logging import clock, counted, notice, printable, quietly, warn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="a media file, a folder, a manifest, or - for standard input",
    )
    parser.add_argument(
        "--format", choices=("txt", "jsonl", "srt", "vtt"), help="default: the output's suffix, or txt"
    )
    parser.add_argument(
        "--output",
        metavar="PATH",
        help="a file, or a folder for several inputs' subtitles; the same command continues a killed job",
    )
    parser.add_argument("--timestamps", choices=("segment", "word"), help="add times and confidences")
    parser.add_argument("--frames", metavar="DIR", help="save a sheet of a video's frames for each segment")
    parser.add_argument("--stats", metavar="FILE", help="also write the closing statistics, as JSON")
    parser.add_argument("--stream", action="store_true", help="print the text as it is generated")
    parser.add_argument(
        "--keep-special-tokens", action="store_true", help="show each window's prompt and special tokens"
    )
    options.add_overwrite(parser)
    options.add_decoding(parser)
    options.add_source(parser)


def run(arguments: argparse.Namespace) -> int:
    inputs = [path if path == "-" else options.source_of(arguments, path) for path in arguments.inputs]
    with quietly(arguments.quiet):
        return _stream(arguments, inputs) if arguments.stream else _transcribe(arguments, inputs)


def _transcribe(arguments: argparse.Namespace, inputs: list[Any]) -> int:
    from nemo_like.inference.outputs import format_lines

    keywords = options.decoding_keywords(arguments, nemo_like.transcribe)
    if arguments.frames and not arguments.output:
        keywords.setdefault("format", "jsonl")  # Only JSON Lines can name the sheets.

    def show(results: list[dict[str, Any]]) -> None:
        format, is_timed = keywords.get("format", "txt"), arguments.timestamps is not None
        has_turns = arguments.channel == "each"
        for line in (
            [] if arguments.output else format_lines(results, format, is_timed=is_timed, has_turns=has_turns)
        ):
            print(line, flush=True)

    options.share_rows()
    try:
        results = nemo_like.transcribe(arguments.model, inputs, distributed=True, **keywords)
    except InputError as error:
        show(error.result or [])
        raise
    if not options.prints_results():
        return 0
    show(results)
    num_failed = results.statistics["num_failed"]
    if arguments.output and num_failed < len(results):
        notice(f"Wrote {counted(len(results) - num_failed, 'transcript')} to {arguments.output}.")
    for line in _describe(results.statistics):
        notice(line)
    if num_failed:
        notice(f"{num_failed} of {counted(len(results), 'input')} failed.")
    return 1 if num_failed else 0


def _stream(arguments: argparse.Namespace, inputs: list[Any]) -> int:
    from nemo_like.inference.outputs import one_line
    from nemo_like.inference.stream import stream_inputs

    allowed = {"output": None, "timestamps": None, "frames": None, "stats": None, "beam": 1, "format": "txt"}
    for flag, value in allowed.items():
        if getattr(arguments, flag) not in (None, value):
            raise InputError(
                f"--stream prints plain, greedy text as it comes. Leave out --{flag}, or --stream."
            )
    num_failed, keywords = 0, options.decoding_keywords(arguments, stream_inputs)
    for name, pieces in stream_inputs(arguments.model, inputs, **keywords):
        lead = "" if name is None else f"{printable(name)}\t"
        try:
            for piece in pieces:
                print(lead + one_line(piece), end="", flush=True)
                lead = ""
        except InputError as error:
            warn(str(error))
            num_failed += 1
        print(lead, flush=True)
    return 1 if num_failed else 0


def _describe(figures: dict[str, Any]) -> Iterator[str]:
    rows = [f"{figures['num_ended_naturally']:,} ended naturally"]
    if num_cut := figures["num_at_token_limit"]:
        more = ", ..." if num_cut > len(figures["first_at_token_limit"]) else ""
        rows.append(f"{num_cut:,} cut short ({', '.join(figures['first_at_token_limit'])}{more})")
    rows += [f"{figures[f'num_{kind}']:,} {kind}" for kind in ("looped", "failed") if figures[f"num_{kind}"]]
    yield f"{counted(figures['num_rows'], 'row')}: {', '.join(rows)}."
    if num_ends := figures["num_early_ends"]:
        yield f"The model ended its text early {counted(num_ends, 'time')}, and the rest was decoded."
    if figures["rtfx"]:
        yield (
            f"{clock(figures['audio_seconds'])} of audio in {clock(figures['elapsed_seconds'])}: "
            f"real-time factor {figures['real_time_factor']:.3g}. "
            f"{counted(figures['num_generated_tokens'], 'token')} generated."
        )
        yield (
            f"Batches: {figures['num_batches']:,}, final size {figures['final_batch_size']}, "
            f"out-of-memory retries {figures['num_out_of_memory_retries']}. "
            f"Input: {clock(figures['real_input_seconds'])} real, "
            f"{clock(figures['padded_input_seconds'])} padded."
        )
