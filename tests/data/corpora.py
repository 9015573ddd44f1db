"""Three clips, which each kind of source lays out in its own way."""

import gzip
import json
import pickle

import numpy as np
import soundfile

from nemo_like.data.cuts import slots_of, text_of
from nemo_like.data.loading import load_audio
from nemo_like.data.sources import all_records, open_source, read_rows
from tests.helpers import RATE, sound, write_rows

CLIPS = [("a", 1.0, "Grüß dich, Zoë"), ("b", 1.5, '"Nein"; sagte er'), ("c", 0.5, "für 5 €")]
EXPECTED = [(seconds, text) for _, seconds, text in CLIPS]


def write_clip(path, seconds, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, sound(seconds, seed), RATE)
    return path


def write_clips(folder, suffix=".wav"):
    return [write_clip(folder / f"{name}{suffix}", seconds, i) for i, (name, seconds, _) in enumerate(CLIPS)]


def write_manifest(folder):
    write_clips(folder)
    rows = [
        {"audio_filepath": f"{name}.wav", "text": text, "lang": "de", "speaker": name}
        for name, _, text in CLIPS
    ]
    return write_rows(folder / "clips.jsonl", rows)


def rows_of(data, **options):
    return read_rows(data, with_text=True, **options)


def read(data, **options):
    """Each row's duration and text, or its problem."""
    return [row.problem or (row.cut.duration, text_of(row.cut)) for row in rows_of(data, **options)]


def described(cut):
    parts = [(part.start, part.duration, part.text, part.speaker) for part in cut.supervisions]
    return cut.start, cut.duration, parts, slots_of(cut)["source_lang"], load_audio(cut).tobytes()


def assert_keeps_the_contract(data, scratch):
    """A source and its records survive pickling, and portable rows read back to the same cuts."""
    source = pickle.loads(pickle.dumps(open_source(data, with_text=True)))
    assert json.loads(json.dumps(source.fingerprint())) == open_source(data, with_text=True).fingerprint()
    rows = [source.resolve(pickle.loads(pickle.dumps(record))) for record in all_records(source)]
    pickle.dumps(source)
    assert [described(row.cut) for row in rows] == [described(row.cut) for row in rows_of(data)]
    json.dumps([row.fields for row in rows])
    if stored := [row for row in rows if row.portable]:
        (scratch / "elsewhere").mkdir(exist_ok=True)
        again = rows_of(write_rows(scratch / "elsewhere" / "m.jsonl", [row.portable for row in stored]))
        assert [described(row.cut) for row in again] == [described(row.cut) for row in stored]
    return rows


def assert_reads_the_clips(data, scratch):
    rows = assert_keeps_the_contract(data, scratch)
    assert [(row.cut.duration, text_of(row.cut)) for row in rows] == EXPECTED
    for seed, row in enumerate(rows):
        np.testing.assert_allclose(load_audio(row.cut), sound(row.cut.duration, seed), atol=1e-4)
    return rows


def compress(path):
    path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
    path.unlink()
