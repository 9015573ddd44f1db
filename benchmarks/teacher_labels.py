"""Prints how right a teacher's labels are, and whether the wrong ones come first in a run's labels.jsonl.

python benchmarks/teacher_labels.py RUN/labels.jsonl TRUE_DATA [--minutes 10]

TRUE_DATA has the true text of the same files, each of which must be one clip. The run never saw it.
"""

import argparse
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

from nemo_like.data.cuts import Row, slots_of, text_of, text_origin
from nemo_like.data.sources import read_rows
from nemo_like.text.metrics import Utterance, score


def file_name(row: Row) -> str:
    return Path(str(row.audio_path)).name


def word_errors(rows: Sequence[Row], truth: dict[str, str]) -> tuple[int, float]:
    """The number of word errors in these labels, and their WER."""
    utterances = [
        Utterance("", truth[file_name(row)], text_of(row.cut) or "", slots_of(row.cut)["source_lang"])
        for row in rows
    ]
    scores = score(utterances, "auto")
    return sum(scores[kind] for kind in ("substitutions", "deletions", "insertions")), scores["wer"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("labels")
    parser.add_argument("true_data")
    parser.add_argument("--minutes", type=float, default=10, help="of listening, from the top")
    arguments = parser.parse_args()
    truth = {file_name(row): text_of(row.cut) or "" for row in read_rows(arguments.true_data, with_text=True)}
    rows = read_rows(arguments.labels, with_text=True)
    ends = list(accumulate(row.cut.duration for row in rows))
    num_heard = sum(end <= 60 * arguments.minutes for end in ends)
    parts = {
        "all": rows,
        "kept": [row for row in rows if text_origin(row.cut) != "dropped"],
        "dropped": [row for row in rows if text_origin(row.cut) == "dropped"],
        f"first {arguments.minutes:g} minutes": rows[:num_heard],
        "the rest": rows[num_heard:],
    }
    num_errors = word_errors(rows, truth)[0]
    print(f"{'':18}{'Labels':>7}{'WER':>9}{'Of the audio':>14}{'Of the errors':>15}")
    for name, part in parts.items():
        if part:
            (errors, rate), seconds = word_errors(part, truth), sum(row.cut.duration for row in part)
            print(f"{name:18}{len(part):7}{rate:8.2f}%{seconds / ends[-1]:14.0%}{errors / num_errors:15.0%}")


if __name__ == "__main__":
    main()
