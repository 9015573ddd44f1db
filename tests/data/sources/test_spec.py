import copy

import pytest

from nemo_like import InputError
from nemo_like.data.cuts import slots_of
from nemo_like.data.sources import parse_source, reading
from tests.data.corpora import (
    assert_keeps_the_contract,
    read,
    rows_of,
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
