import pytest
from lhotse import CutSet, Recording, RecordingSet, SupervisionSegment, SupervisionSet

import nemo_like
from nemo_like import InputError
from nemo_like.data.cuts import slots_of
from nemo_like.data.loading import load_audio
from nemo_like.data.sources import open_source, read_rows
from tests.data.corpora import (
    CLIPS,
    EXPECTED,
    assert_reads_the_clips,
    compress,
    read,
    rows_of,
    write_clips,
)
from tests.helpers import RATE, plain_data


def test_lhotse_recordings_with_supervisions(tmp_path):
    recordings = RecordingSet.from_recordings(map(Recording.from_file, write_clips(tmp_path / "audio")))
    whole = [SupervisionSegment(name, name, 0, seconds, text=text) for name, seconds, text in CLIPS]
    others = [
        SupervisionSegment("x", "b", 0.5, 0.25, text="x"),
        SupervisionSegment("y", "b", 1, 9),
        SupervisionSegment("z", "gone", 0, 1),
    ]
    folder = tmp_path / "manifests"
    folder.mkdir()
    for split, supervisions in (("test", whole), ("train", others)):
        recordings.to_file(folder / f"set_recordings_{split}.jsonl.gz")
        SupervisionSet.from_segments(supervisions).to_file(folder / f"set_supervisions_{split}.jsonl.gz")
    assert_reads_the_clips(folder, tmp_path)
    assert (
        read(folder / "set_recordings_test.jsonl.gz")
        == read(folder / "set_supervisions_test.jsonl.gz")
        == EXPECTED
    )
    part, late, lost = rows_of(folder, for_training=True)
    assert (part.cut.start, part.cut.duration) == (0.5, 0.25)
    assert "ends at 1.50 s" in late.problem and "has no recording gone" in lost.problem
    (folder / "set_recordings_test.jsonl.gz").unlink()
    with pytest.raises(InputError, match="recordings are not beside it"):
        read(folder / "set_supervisions_test.jsonl.gz")


def lhotses_shar(tmp_path, format="flac"):
    cuts = []
    for path, (name, seconds, text) in zip(write_clips(tmp_path / "audio"), CLIPS, strict=True):
        cut = Recording.from_file(path).to_cut()
        cut.supervisions, cut.lang = [SupervisionSegment(name, name, 0, seconds, text=text)], "de"
        cuts.append(cut)
    (tmp_path / "shar").mkdir()
    CutSet.from_cuts(cuts).to_shar(tmp_path / "shar", {"recording": format, "lang": "jsonl"}, shard_size=2)
    return tmp_path / "shar"


def test_shar_that_lhotse_wrote(tmp_path):
    folder = lhotses_shar(tmp_path)
    rows = assert_reads_the_clips(folder, tmp_path)
    assert (
        slots_of(rows[0].cut)["source_lang"] == "de" and open_source(folder, with_text=True).num_shards == 2
    )
    assert read(folder / "cuts.{000000..000001}.jsonl.gz") == EXPECTED
    assert read(folder / "cuts.000001.jsonl.gz") == EXPECTED[2:]
    for path in list(folder.glob("*.tar")):
        compress(path)
    assert_reads_the_clips(folder, tmp_path)
    assert open_source(folder, with_text=True).is_sequential


@pytest.mark.parametrize("format", ["opus", "mp3"])
def test_lossy_shar(tmp_path, format):
    lengths = [len(load_audio(row.cut)) for row in rows_of(lhotses_shar(tmp_path, format))]
    assert lengths == [seconds * RATE for seconds, _ in EXPECTED]


def test_damaged_shar(tmp_path):
    folder = lhotses_shar(tmp_path, "wav")
    first, second = sorted(folder.glob("*.tar"))
    second.write_bytes(first.read_bytes())
    first.write_bytes(first.read_bytes()[:50_000])
    good, cut, swapped, extra = read(folder)
    assert good == EXPECTED[0] and f"{first} is damaged" in cut
    assert f"{second} has a.wav in this cut's place" in swapped and "more audio than" in extra
    second.unlink()
    assert f"{second} does not exist" in read(folder)[2]


def test_an_endless_cut_set_is_refused_at_once(manifest, model):
    cuts = CutSet([one.cut for one in read_rows(manifest, with_text=True)])
    endless = [cuts.repeat(), cuts.repeat().shuffle().filter(bool), CutSet.mux(cuts, cuts.repeat())]
    for source in (*endless, CutSet.infinite_mux(cuts, cuts), cuts.repeat(2) + cuts.repeat()):
        with pytest.raises(nemo_like.InputError, match="never ends"):
            plain_data(model, source)
    assert nemo_like.check(cuts.repeat(2))["num_rows"] == 40
    assert nemo_like.check(CutSet.mux(cuts, cuts.repeat(), stop_early=True))["num_rows"] >= 20
