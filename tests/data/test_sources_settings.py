import copy
import gzip
import itertools
import json
import multiprocessing
import sys
import tracemalloc

import pytest

from nemo_like import InputError
from nemo_like.audio.io import probe_audio
from nemo_like.data import loading
from nemo_like.data.cuts import slots_of
from nemo_like.data.sources import iter_rows, open_source, parse_source, reading
from nemo_like.data.sources import manifest as manifests
from nemo_like.data.sources.manifest import json_rows
from tests.data.corpora import (
    EXPECTED,
    assert_keeps_the_contract,
    read,
    rows_of,
    write_clip,
    write_clips,
    write_manifest,
)
from tests.helpers import write_rows

PLUGIN = """
import nemo_like

@nemo_like.register_source("listing")
class Listing(nemo_like.Source):
    @classmethod
    def detects(cls, path):
        return path.suffix == ".lst"

    def rows(self, shard):
        name, other = self.path.read_text().split()
        yield {"audio": name, "text": "by name"}
        yield {"audio": (self.path.parent / other).read_bytes(), "text": "as bytes"}
"""


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"weight": 0}, "the source calls has the weight 0"),
        ({"weight": -1}, "the source calls has the weight -1"),
        ({"weight": "nan"}, "weight"),
        ({"wieght": 1}, "Did you mean weight"),
        ({"pipeline": "timed"}, "plain, timestamped"),
        ({"language": False}, "in quotes"),
        ({"encoding": "klingon"}, "unknown encoding"),
        ({"encoding": "base64"}, "unknown encoding"),
        ({"columns": {"Sentence": "text"}}, "ROLE=COLUMN"),
        ({"allow_commands": "no"}, "true or false"),
        ({"path": None}, "no path"),
    ],
)
def test_bad_settings(settings, reason):
    with pytest.raises(InputError, match=f"data.train.*{reason}"):
        parse_source({"path": "a.jsonl", "name": "calls"} | settings, "data.train")


def test_a_sources_prompt_fields_outrank_its_rows(tmp_path):
    write_clips(tmp_path)
    own = {"audio_filepath": "a.wav", "text": "x", "lang": "en", "target_lang": "en", "pnc": "yes"}
    data = {"path": write_rows(tmp_path / "m.jsonl", [own]), "language": "de", "fields": {"pnc": False}}
    [row] = assert_keeps_the_contract(data, tmp_path)
    slots = slots_of(row.cut)
    assert (slots["source_lang"], slots["target_lang"], slots["pnc"], row.fields) == ("de", None, False, own)


def test_a_mixed_cuts_language_is_portable(tmp_path):
    [row, *_] = rows_of(write_manifest(tmp_path))
    path = write_rows(tmp_path / "cuts.jsonl", [row.cut.pad(2).to_dict()])
    [mixed] = assert_keeps_the_contract({"path": path, "language": "fr"}, tmp_path)
    assert slots_of(mixed.cut)["source_lang"] == "fr"


def test_usual_names_in_json_leave_nemos_rows_as_they_are(tmp_path):
    write_clips(tmp_path)
    rows = [
        {"Path": "a.wav", "sentence": "one", "speaker_id": 7},
        {
            "audio_filepath": "b.wav",
            "path": "x",
            "text": "two",
            "sentence": "y",
            "speaker_id": 7,
            "start": 1,
            "end": 9,
        },
        {"path": "c.wav", "text": "x", "sentence": "y"},
    ]
    first, second, third = rows_of(write_rows(tmp_path / "m.jsonl", rows))
    assert [(row.cut.duration, row.cut.supervisions[0].speaker) for row in (first, second)] == [
        (1, "7"),
        (1.5, None),
    ]
    assert "--columns text=sentence" in third.problem


def test_a_pattern_of_manifests_in_several_folders(tmp_path):
    for number in (9, 10):
        write_manifest(tmp_path / f"part{number}")
    rows = rows_of(tmp_path / "part{9..10}" / "clips.jsonl")
    assert [row.audio_path for row in rows[::3]] == [str(tmp_path / f"part{n}" / "a.wav") for n in (9, 10)]


@pytest.mark.parametrize("is_array", [False, True])
def test_a_manifest_is_read_lazily(tmp_path, is_array):
    write_clips(tmp_path)
    lines = [json.dumps({"audio_filepath": "a.wav", "text": "word " * 20})] * 30_000
    content = f"[{', '.join(lines)}]" if is_array else "\n".join(lines)
    (tmp_path / "m.json.gz").write_bytes(gzip.compress(content.encode(), 1))
    source = open_source(tmp_path / "m.json.gz", with_text=True)
    tracemalloc.start()
    count = sum(1 for _ in source.records(0))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == len(lines) and peak < len(content) / 5
    assert len(list(itertools.islice(iter_rows(tmp_path / "m.json.gz", with_text=True), 3))) == 3


@pytest.mark.parametrize("block", [7, 64, 1_000])
def test_an_array_reads_the_same_wherever_its_blocks_end(tmp_path, monkeypatch, block):
    monkeypatch.setattr(manifests, "_BLOCK_CHARS", block)
    rows = [{"text": '], "' * number, "list": [[number]]} for number in range(20)]
    path = tmp_path / "m.json"
    path.write_text(json.dumps(rows, indent=1))
    assert [row.fields for row in json_rows(path)] == rows
    path.write_text(json.dumps(rows)[:-9])
    with pytest.raises(InputError, match="row 20: it is not valid JSON"):
        list(json_rows(path))


def test_durations_are_cached_outside_the_corpus_until_a_file_changes(tmp_path, monkeypatch):
    path = write_manifest(tmp_path)
    before = sorted(tmp_path.iterdir())
    assert read(path) == EXPECTED and sorted(tmp_path.iterdir()) == before
    loading._measure_once.cache_clear()
    probed, probe = [], probe_audio
    monkeypatch.setattr(
        "nemo_like.data.loading.probe_audio",
        lambda source: probed.append(source.name) or probe(source),
    )
    write_clip(tmp_path / "b.wav", 2)
    assert [seconds for seconds, _ in read(path)] == [1, 2, 0.5] and probed == ["b.wav"]


@pytest.mark.parametrize("name", ["cache", "cache/durations-2.sqlite"])
def test_a_cache_that_cannot_be_used_costs_only_a_notice(tmp_path, monkeypatch, capsys, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("in the way" * 100)
    monkeypatch.setenv("NEMO_LIKE_CACHE", str(tmp_path / "cache"))
    assert read(write_manifest(tmp_path)) == EXPECTED
    assert capsys.readouterr().err.count("Durations are not cached") == 1


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_processes_share_the_cache(tmp_path, monkeypatch):
    paths = [str(write_clip(tmp_path / f"{number}.wav", 0.01 * number)) for number in range(1, 41)]
    loading.probe_source(paths[0])
    with multiprocessing.get_context("fork").Pool(3) as pool:
        infos = pool.map(loading.probe_source, paths, chunksize=1)
    monkeypatch.setattr("nemo_like.data.loading.probe_audio", None)
    assert [loading.probe_source(path) for path in paths] == infos
    assert [info.num_samples for info in infos] == [160 * number for number in range(1, 41)]


def test_a_source_of_ones_own_in_a_plugin(tmp_path, monkeypatch):
    write_clips(tmp_path)
    (tmp_path / "plugin.py").write_text(PLUGIN)
    monkeypatch.setenv("NEMO_LIKE_PLUGINS", str(tmp_path / "plugin.py"))
    monkeypatch.setattr(reading, "SOURCES", copy.copy(reading.SOURCES))
    for name in ("my.lst", "my.other"):
        (tmp_path / name).write_text("a.wav b.wav")
    expected = [(1, "by name"), (1.5, "as bytes")]
    assert read(tmp_path / "my.lst") == read({"path": tmp_path / "my.other", "kind": "listing"}) == expected
    assert_keeps_the_contract(tmp_path / "my.lst", tmp_path)


def test_the_other_fields_of_a_nemo_row_select_nothing_and_keep_their_names(tmp_path):
    write_clips(tmp_path)
    fields = {"audio_filepath": "b.wav", "start_seconds": 0.5, "end_seconds": 1, "transcript": "x"}
    [row] = iter_rows(write_rows(tmp_path / "m.jsonl", [fields]), with_text=False)
    assert (row.cut.start, row.cut.duration, row.fields) == (0, 1.5, fields)
