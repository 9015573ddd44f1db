import gzip
import shutil
import tarfile

import numpy as np
import pytest

from nemo_like import InputError
from nemo_like.data.loading import load_audio
from nemo_like.data.sources import open_source
from tests.data.corpora import CLIPS, EXPECTED, assert_reads_the_clips, compress, read, rows_of, write_clips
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
