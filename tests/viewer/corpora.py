"""Small corpora for the viewer's tests."""

import numpy as np

from nemo_like.viewer.dataset import make_datasets, open_sources
from nemo_like.viewer.mend import mended_path, write_mended
from tests.helpers import RATE, sound, write_rows, write_wav

NUM_ROWS = 45
MARKUP = (
    "<img src=x onerror='window.hacked=1'><script>window.hacked=1</script> **bold** [link](x) `code` "
    "${window.hacked=1} {{value}} $$x^2$$ &amp; </td></table>"
)
SPECIAL_TEXTS = {7: MARKUP, 12: "今日はいい天気です", 13: "आज मौसम अच्छा है"}


def segment(number):
    """Row `number`'s own quiet sound. They last 0.5, 0.75 and 1 s in turn."""
    return 0.1 * sound(0.5 + 0.25 * (number % 3), seed=number)


def write_corpus(folder):
    """Every row is a stretch of one recording, but row 9, whose file is missing."""
    rows, offset = [], 0.0
    for number in range(1, NUM_ROWS + 1):
        seconds = len(segment(number)) / RATE
        text = SPECIAL_TEXTS.get(number, f"the {'fox' if number % 5 == 0 else 'dog'} took tablet n{number}x")
        audio, language = "gone.wav" if number == 9 else "all.wav", {12: "ja", 13: "hi"}.get(number, "en")
        rows.append(
            {"audio_filepath": audio, "offset": offset, "duration": seconds, "text": text, "lang": language}
        )
        offset += seconds
    write_wav(folder / "all.wav", np.concatenate([segment(number) for number in range(1, NUM_ROWS + 1)]))
    return write_rows(folder / "data.jsonl", rows), rows


def write_results(path, rows, predictions):
    """Right but for `predictions`, by row number. In reverse, so that a match by place would be wrong."""
    results = [
        row | {"pred_text": predictions.get(number, row["text"]), "language": row["lang"], "truncated": False}
        for number, row in enumerate(rows, start=1)
    ]
    return write_rows(path, results[::-1])


def dataset_of(data, edits=None, model=None):
    return make_datasets(open_sources([data], None), edits, model)[0]


def entries_of(dataset):
    return [dataset.entry(number, record) for number, record in dataset.records()]


def write_out(dataset, folder):
    *_, written = write_mended(dataset, mended_path(dataset, folder))
    return written


def texts(dataset):
    return [
        None if dataset.edit_of(entry).excluded else dataset.text_of(entry) for entry in entries_of(dataset)
    ]


def finished(scan):
    scan.step()
    while scan.is_running:
        scan.step()
    return scan
