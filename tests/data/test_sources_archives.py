import gzip
import shutil
import tarfile

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from lhotse import CutSet, Recording, SupervisionSegment

from nemo_like import InputError
from nemo_like.data.cuts import slots_of
from nemo_like.data.loading import load_audio
from nemo_like.data.sources import hf, open_source
from tests.data.corpora import CLIPS, EXPECTED, assert_reads_the_clips, read, rows_of, write_clips
from tests.helpers import RATE, sound, write_rows

ROWS = [
    {"audio_filepath": f"_{name}.wav", "duration": seconds, "text": text, "shard_id": index // 2}
    for index, (name, seconds, text) in enumerate(CLIPS)
]


@pytest.fixture
def tarred(tmp_path):
    """As NeMo's convert_to_tarred_audio_dataset.py lays a set out."""
    paths, folder = write_clips(tmp_path / "audio"), tmp_path / "tarred"
    (folder / "sharded_manifests").mkdir(parents=True)
    write_rows(folder / "tarred_audio_manifest.json", ROWS)
    for shard in (0, 1):
        write_rows(folder / "sharded_manifests" / f"manifest_{shard}.json", ROWS[2 * shard : 2 * shard + 2])
        with tarfile.open(folder / f"audio_{shard}.tar", "w") as tar:
            for path in paths[2 * shard : 2 * shard + 2]:
                tar.add(path, f"_{path.name}")
    return folder


def compress(path):
    path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
    path.unlink()


@pytest.mark.parametrize(
    "name",
    [
        "",
        "tarred_audio_manifest.json",
        "audio_{0..1}.tar",
        "audio__OP_0..1_CL_.tar",
        "audio_*.tar",
        "sharded_manifests/manifest__OP_0..1_CL_.json",
    ],
)
def test_a_tarred_set_by_any_of_its_names(tarred, tmp_path, name):
    rows = assert_reads_the_clips(tarred / name, tmp_path)
    source = open_source(tarred / name, with_text=True)
    assert (source.num_shards, source.is_sequential) == (2, False)
    assert rows[0].cut.recording.sources[0].type == "file" and rows[2].audio_path == str(
        tarred / "audio_1.tar"
    )


def test_compressed_tars_are_sequential(tarred, tmp_path):
    for shard in (0, 1):
        compress(tarred / f"audio_{shard}.tar")
    assert_reads_the_clips(tarred, tmp_path)
    assert open_source(tarred, with_text=True).is_sequential


def test_several_rows_of_one_member_in_tars_that_lie_elsewhere(tarred, tmp_path):
    rows = [
        {"audio_filepath": name, "offset": offset, "duration": 0.5}
        for name, offset in (("_b.wav", 0), ("_b-sub1.wav", 1))
    ]
    data = {"path": write_rows(tmp_path / "m.json", rows), "tars": "tarred/audio_{0..1}.tar"}
    first, second = rows_of(data)
    np.testing.assert_allclose(load_audio(second.cut), sound(1.5, 1)[RATE:], atol=1e-4)
    assert first.cut.recording_id == second.cut.recording_id


@pytest.mark.parametrize("mode", ["w", "w:gz"])
@pytest.mark.parametrize(
    ("members", "names", "durations"),
    [
        ("a.wav a-sub1.wav c.wav", "a.wav a-sub1.wav", [1, 1.5]),
        ("a.flac a-sub1.flac c.flac", "a.wav a-sub1.wav c.wav c-sub1.wav", [1, 1.5, 0.5, 0.5]),
        ("a.txt a.flac a.wav", "a.flac a.wav", [1.5, 0.5]),
    ],
    ids=["named like a further row", "force_codec", "one stem"],
)
def test_each_row_gets_its_own_member(tmp_path, mode, members, names, durations):
    with tarfile.open(tmp_path / "audio_0.tar", mode) as tar:
        for path, name in zip(write_clips(tmp_path / "audio"), members.split(), strict=True):
            tar.add(path, name)
    rows = [{"audio_filepath": name, "text": name, "shard_id": 0} for name in names.split()]
    assert read(write_rows(tmp_path / "m.json", rows)) == list(zip(durations, names.split(), strict=True))


def test_rows_of_a_tarred_set_that_are_saved_beside_it(tarred):
    assert read(write_rows(tarred / "good.jsonl", [row.portable for row in rows_of(tarred)])) == EXPECTED


def test_a_pattern_over_several_tarred_sets_is_refused(tarred, tmp_path):
    shutil.copytree(tarred, tmp_path / "tarred2")
    with pytest.raises(InputError, match="several tarred sets"):
        read(tmp_path / "tarred*" / "audio_*.tar")


def test_some_of_the_shards(tarred):
    assert read(tarred / "audio_1.tar") == read(tarred / "sharded_manifests/manifest_1.json") == EXPECTED[2:]


@pytest.mark.parametrize("fault", ["cut", "cut and compressed", "header", "missing"])
def test_a_damaged_shard_is_named_and_spoils_only_the_rows_it_lost(tarred, fault):
    path = tarred / "audio_0.tar"
    content = path.read_bytes()
    second = content.index(b"_b.wav")
    spoiled = {"cut": content[:50_000], "cut and compressed": gzip.compress(content)[:50_000]}
    path.write_bytes(spoiled.get(fault, content[:second] + b"?" * 512 + content[second + 512 :]))
    if fault == "missing":
        path.unlink()
    rows = read(tarred)
    problems = [row for row in rows if isinstance(row, str)]
    assert len(rows) == 3 and len(problems) == 1 + (fault == "missing")
    assert all("audio_0.tar" in problem for problem in problems)


@pytest.mark.parametrize(
    ("name", "reason"),
    [("audio_{0..2}.tar", "audio_2.tar does not exist"), ("a_{0..99999999999}.tar", "1,000,000")],
)
def test_a_bad_pattern(tarred, name, reason):
    with pytest.raises(InputError, match=reason):
        read(tarred / name)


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


def write_parquet(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path


@pytest.mark.parametrize("form", ["struct", "bytes", "array", "path"])
def test_parquet(tmp_path, form):
    rows = []
    for seed, (path, (_, seconds, text)) in enumerate(zip(write_clips(tmp_path), CLIPS, strict=True)):
        forms = {
            "struct": {"audio": {"bytes": path.read_bytes(), "path": path.name}, "file": "/gone.wav"},
            "bytes": {"sound": path.read_bytes(), "start": 100.0, "end": 101.0, "language": 3},
            "array": {"audio": {"array": sound(seconds, seed).tolist(), "sampling_rate": RATE}},
            "path": {"path": path.name},
        }
        rows.append(forms[form] | {"Sentence": text, "score": float("nan")})
    [first, *_] = assert_reads_the_clips(write_parquet(tmp_path / "t.parquet", rows), tmp_path)
    assert slots_of(first.cut)["source_lang"] is None


def test_a_folder_of_parquet_splits(tmp_path, monkeypatch):
    rows = [
        {"audio": path.read_bytes(), "text": clip[2]}
        for path, clip in zip(write_clips(tmp_path), CLIPS, strict=True)
    ]
    folder = tmp_path / "set"
    for name, part in {
        "train-00000-of-00002": rows[:2],
        "train-00001-of-00002": rows[2:],
        "test-00000-of-00001": rows[:1],
    }.items():
        last = write_parquet(folder / "data" / f"{name}.parquet", part)
    assert (read(folder, for_training=True), read(folder)) == (EXPECTED, EXPECTED[:1])
    assert not open_source(folder, with_text=True).is_sequential
    monkeypatch.setattr(hf, "MAX_INDEXED_BYTES", 1_000)
    assert open_source(folder, with_text=True).is_sequential
    last.write_bytes(last.read_bytes()[:-100])
    with pytest.raises(InputError, match=f"{last.name} is damaged"):
        read(folder)
    write_parquet(folder / "de" / "test" / "0000.parquet", rows[2:])
    with pytest.raises(InputError, match=r"subsets: default, de.*--subset"):
        read(folder)
    assert read({"path": folder, "subset": "de"}) == EXPECTED[2:]


def test_times_beside_embedded_audio_are_ignored_when_its_column_is_named_too(tmp_path):
    audio = write_clips(tmp_path)[0].read_bytes()
    row = {"clean": audio, "noisy": audio, "start": 0.25, "end": 0.5, "text": "x"}
    data = {"path": write_parquet(tmp_path / "t.parquet", [row]), "columns": {"audio": "noisy"}}
    assert read(data) == [(1, "x")]


def test_partly_converted_splits_are_not_merged(tmp_path):
    audio = write_clips(tmp_path)[0].read_bytes()
    for split in ("train", "test"):
        write_parquet(
            tmp_path / "set" / f"partial-{split}" / "0000.parquet", [{"audio": audio, "text": split}]
        )
    assert read(tmp_path / "set", for_training=True) == [(1, "train")]
