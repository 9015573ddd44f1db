import multiprocessing
import sys

import pytest

from nemo_like.audio.io import probe_audio
from nemo_like.data import loading
from tests.data.corpora import (
    EXPECTED,
    read,
    write_clip,
    write_manifest,
)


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
