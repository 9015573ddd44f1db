import pytest
import yaml

import nemo_like
from nemo_like import InputError
from nemo_like.data.cuts import slots_of
from nemo_like.data.index import RowIndex
from nemo_like.data.sources import read_rows
from tests.helpers import make_rows, write_rows


@pytest.fixture
def config(tmp_path):
    for name, count in (("a", 1), ("b", 2), ("c", 3)):
        write_rows(tmp_path / f"{name}.json", make_rows(tmp_path, count))

    def write(content):
        (path := tmp_path / "config.yaml").write_text(yaml.safe_dump(content))
        return path

    return write


def nemo(name, **more):
    return {"type": "nemo", "manifest_filepath": f"{name}.json", **more}


def test_weights_multiply_through_groups_and_tags_reach_the_rows(config):
    inner = [nemo("b", weight=3), nemo("c", weight=1, tags={"pnc": "no", "source_lang": "hi"})]
    listed = [
        nemo("a", weight=0.2),
        {"type": "group", "weight": 0.8, "tags": {"source_lang": "de"}, "input_cfg": inner},
    ]
    path = config({"model": {"train_ds": {"input_cfg": listed}, "test_ds": {"manifest_filepath": "b.json"}}})
    rows = RowIndex.open("data.train", path, None)
    weights = {part.name: part.source.spec.weight for part in rows.sources}
    assert weights == pytest.approx({"a": 0.2, "b": 0.6, "c": 0.2})
    slots = [slots_of(row.cut) for row in rows]
    assert [(one["source_lang"], one.get("pnc")) for one in slots[::3]] == [("en", None), ("de", "no")]
    assert nemo_like.check(path)["num_rows"] == 6 and len(read_rows(path, with_text=True)) == 2


def test_a_bare_list_with_no_weights_is_read_once(config):
    rows = RowIndex.open("data.train", config([nemo("a"), nemo("c")]), None)
    assert len(rows) == 4 and not any(part.source.spec.weight for part in rows.sources)


def test_manifests_with_their_weights(config):
    path = config({"train_ds": {"manifest_filepath": [["a.json", 1], ["b.json", 3]]}})
    assert [part.source.spec.weight for part in RowIndex.open("data.train", path, None).sources] == [
        0.25,
        0.75,
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"out": "run"}, "goes to --config"),
        ([{"type": "txt", "paths": "a.txt"}], "an entry of txt"),
        ([nemo("a", weight=-1)], "Give a number above 0"),
        ([{"type": "nemo", "manifest_filepath": "${data}/a.json"}], "Write one path out in full"),
        ({"input_cfg": "config.yaml"}, "lists nothing"),
        ([{"type": "group", "input_cfg": "config.yaml"}], "8 deep at most"),
    ],
)
def test_what_cannot_be_read_is_named(config, content, message):
    with pytest.raises(InputError, match=message):
        read_rows(config(content), with_text=True)
