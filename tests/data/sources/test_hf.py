import json
import os
import subprocess
import sys
import tarfile

import pyarrow
import pyarrow.parquet
import pytest

from nemo_like import InputError
from nemo_like.data.cuts import slots_of
from nemo_like.data.sources import hf, open_source
from tests.data.corpora import CLIPS, EXPECTED, assert_reads_the_clips, read, write_clips
from tests.data.hub_stand_in import serving
from tests.helpers import RATE, ROOT, sound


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


# The real client runs against a stand-in Hub, in a process of its own since it reads its endpoint on import.
READER = """
import json, pickle, sys

def only_the_stand_in(event, arguments):
    if event == "socket.getaddrinfo" and arguments[:2] != ("127.0.0.1", int(sys.argv[1])):
        raise ConnectionError(f"not the stand-in: {arguments}")

sys.addaudithook(only_the_stand_in)
import datasets, torch
datasets.config.USE_PARQUET_EXPORT = False
from nemo_like import InputError
from nemo_like.data.loading import load_audio
from nemo_like.data.sources import open_source

def described(source, shard):
    rows = map(source.resolve, source.records(shard))
    return [row.problem or [len(load_audio(row.cut)) / 16000, row.fields["text"]] for row in rows]

class Shards:
    def __init__(self, source): self.source = source
    def __len__(self): return self.source.num_shards
    def __getitem__(self, shard): return json.dumps(described(self.source, shard))

results = {}
for name, (data, for_training) in json.loads(sys.argv[2]).items():
    try:
        source = pickle.loads(pickle.dumps(open_source(data, with_text=True, for_training=for_training)))
        loader = torch.utils.data.DataLoader(Shards(source), None, num_workers=2 * (name == "train"))
        results[name] = {"shards": list(map(json.loads, loader)), "splits": source.splits()}
    except InputError as error:
        results[name] = str(error)
print(json.dumps(results))
"""


CARD = """---
configs:
- {config_name: de, data_files: [{split: test, path: de/*}]}
- {config_name: en, data_files: [{split: test, path: en/*}]}
---
"""


ASKED = {
    "train": ("hf://us/packed", True),
    "named": ({"path": "hf://datasets/us/packed@main", "split": "test"}, True),
    "no split": ({"path": "hf://us/packed", "split": "tset"}, True),
    "subset": ({"path": "hf://us/languages", "subset": "en"}, False),
    "no subset": ("hf://us/languages", False),
    "loose": ("hf://us/loose", True),
    "tars": ({"path": "hf://us/tars", "columns": {"text": "txt"}}, True),
    "only train": ("hf://us/loose", False),
    "whole": ({"path": "hf://us/packed", "split": "all"}, True),
    "outside": ("hf://us/outside", True),
    "missing": ("hf://us/missing", True),
}


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    paths = write_clips(root / "us/loose")
    lines = [json.dumps({"file_name": f"{name}.wav", "text": text}) for name, _, text in CLIPS]
    (root / "us/loose/metadata.jsonl").write_text("\n".join(lines))
    rows = [
        {"audio": {"bytes": path.read_bytes(), "path": path.name}, "sentence": clip[2]}
        for path, clip in zip(paths, CLIPS, strict=True)
    ]
    files = {
        "packed/data/train-00000-of-00002": rows[:2],
        "packed/data/train-00001-of-00002": rows[2:],
        "packed/data/test-00000-of-00001": rows[:1],
        "languages/de/unread": rows[:1],
        "languages/en/0": rows[1:2],
        "outside/train": [{"path": str(paths[0]), "text": "a file on the reader's machine"}],
    }
    features = {"audio": {"_type": "Audio"}, "sentence": {"dtype": "string", "_type": "Value"}}
    for name, part in files.items():
        (root / "us" / name).parent.mkdir(parents=True, exist_ok=True)
        metadata = (
            {"huggingface": json.dumps({"info": {"features": features}})} if "audio" in part[0] else None
        )
        table = pyarrow.Table.from_pylist(part, metadata=metadata)
        pyarrow.parquet.write_table(table, root / "us" / f"{name}.parquet")
    (root / "us/languages/README.md").write_text(CARD)
    (root / "us/tars").mkdir()
    with tarfile.open(root / "us/tars/train.tar", "w") as tar:
        for path, (name, _, text) in zip(paths, CLIPS, strict=True):
            (root / "text").write_text(text, "utf-8")
            tar.add(path, path.name)
            tar.add(root / "text", f"{name}.txt")
    with serving(root) as server:
        kept = {k: v for k, v in os.environ.items() if not k.startswith("HF_") and "proxy" not in k.lower()}
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(root / "home")}
        own |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
        command = [sys.executable, "-c", READER, str(server.server_port), json.dumps(ASKED)]
        done = subprocess.run(command, env=kept | own, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), server.fetched, root / "home"


def test_data_sets_are_streamed_from_the_hub(hub):
    results, fetched, home = hub
    first, second, third = map(list, EXPECTED)
    assert results["train"] == {"shards": [[first, second], [third]], "splits": ["train", "test"]}
    assert results["named"]["shards"] == [[first]] and results["subset"]["shards"] == [[second]]
    for name in ("loose", "tars"):
        assert "shards" in results[name], results[name]
        assert [row for shard in results[name]["shards"] for row in shard] == [first, second, third]
    assert "unread.parquet" not in fetched
    assert not [path for path in home.rglob("*") if path.suffix in (".parquet", ".wav", ".tar", ".arrow")]

    assert "Did you mean test" in results["no split"]
    assert "subsets: de, en" in results["no subset"] and "--subset" in results["no subset"]
    assert "is not in the data set" in results["outside"]["shards"][0][0]
    assert "hf://us/missing did not load" in results["missing"]


def test_the_only_split_train_is_not_scored_and_all_is_every_split(hub):
    results, _, _ = hub
    assert "none is named for testing" in results["only train"]
    assert sorted(results["whole"]["shards"]) == sorted(
        results["train"]["shards"] + results["named"]["shards"]
    )
