"""Pack a data set into Lhotse Shar: a few large files, which are quick to copy and to read."""

import argparse

import nemo_like
from nemo_like.cli import options
from nemo_like.logging import clock, counted, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=options.DATA_HELP)
    parser.add_argument("out", metavar="OUT", help="a new or empty folder")
    parser.add_argument("--shard-size", type=int, metavar="N", help="rows in a shard (default: 1000)")
    parser.add_argument("--format", help="flac (default), wav, or opus, which is lossy and small")
    parser.add_argument("--language", metavar="CODE", help="what is spoken (default: each row's own)")
    options.add_overwrite(parser)
    options.add_source(parser)


def run(arguments: argparse.Namespace) -> int:
    data = options.source_of(arguments, arguments.data)
    done = nemo_like.shard(data, arguments.out, **options.keywords(arguments, nemo_like.shard))
    summary = (
        f"Wrote {counted(done['num_rows'], 'row')}, {clock(3600 * done['hours'])} of audio, "
        f"in {counted(done['num_shards'], 'shard')} to {arguments.out}."
    )
    skipped = f" Skipped {counted(len(done['skipped']), 'row')}." if done["skipped"] else ""
    print(printable(summary + skipped), flush=True)
    return 1 if done["skipped"] else 0
