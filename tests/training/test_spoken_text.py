import json
import shutil
import zlib

import pytest

import nemo_like
from nemo_like.audio import piper
from nemo_like.data.sources import read_rows
from nemo_like.errors import InputError
from nemo_like.text.metrics import Utterance
from nemo_like.training import script
from nemo_like.training.distill.distillation import Distillation
from nemo_like.training.term_report import compare_terms
from tests.helpers import RATE, read_jsonl, sound, write_rows
from tests.training.runs import assert_same_run, crash

SPOKEN = []


@nemo_like.register_synthesizer("tones")
class Tones(nemo_like.Synthesizer):
    def speak(self, texts, voice, seed):
        for text in texts:
            SPOKEN.append((voice, text))
            yield sound(1.0, seed=zlib.crc32(text.encode()), rate=RATE // 2), RATE // 2

    def language_of(self, voice):
        return "de" if voice == "hans" else self.language


@pytest.fixture
def from_text(taught, tmp_path, monkeypatch):
    """Trains on a few clips of `text`, in carriers that are short enough for the small model."""
    monkeypatch.setenv("NEMO_LIKE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(script, "_TERM_REPEATS", dict.fromkeys(script.PARTS, (6, 1, 6)))
    monkeypatch.setattr(script, "_SENTENCE_REPEATS", (2, 2, 2))
    monkeypatch.setattr(script, "shipped_carriers", lambda _: [f"{word} {{}}." for word in "ABCDEFGHIJ"])
    SPOKEN.clear()

    def run(*overrides, text="Ng = ing\nyes\n", out="run"):
        (tmp_path / "terms.txt").write_text(text)
        common = {"model.pretrained": taught, "data.text": tmp_path / "terms.txt", "trainer.precision": 32}
        voices = ["data.synthesizer=tones", "data.voices=[ann,bob,eve]", "data.replay=none"]
        length = ["trainer.max_steps=4", "validation.metric=loss", "validation.guard=false"]
        return nemo_like.train(common, voices, length, "optim.lr=1e-3", *overrides, out=tmp_path / out)

    return run


def test_a_run_from_text_alone(from_text, taught, tmp_path, capsys):
    report = from_text("data.style=model", text="Ng = ing\nyes\nso it is said in all of it\n")
    train, test = (read_jsonl(tmp_path / f"run/speech/{part}.jsonl") for part in ("train", "test"))
    assert {row["speaker"] for row in train} == {"ann", "bob"} and {row["speaker"] for row in test} == {"eve"}
    assert any("Ng" in row["text"] for row in train) and not any("Ng" in text for _, text in SPOKEN)
    assert "so it is said in all of it" in [row["text"] for row in train] and not report["is_restyled"]

    terms, printed = report["terms"], capsys.readouterr().out
    assert report["best_step"] and terms["is_voice_held_out"] and "Ng" in terms["not_learnt"]
    assert terms["sets"]["synthetic"]["before"]["num_occurrences"] == 6 and list(terms["sets"]) == [
        "synthetic"
    ]
    assert "synthetic validation WER" in printed and "Not learnt: Ng" in printed
    assert all(
        part in (tmp_path / "run/report.html").read_text() for part in ("False alarms", "Not learnt: Ng")
    )
    assert f"nemo-like view {tmp_path / 'run/speech/train.jsonl'}" in printed

    start, trained = (nemo_like.load(one).network.state_dict() for one in (taught, tmp_path / "run"))
    changed = {name.split(".")[0] for name in start if not start[name].equal(trained[name])}
    assert changed == {"decoder"} and [one["share"] for one in report["blend"]["tried"]] == [1]


def test_a_run_resumes_exactly_from_its_own_speech(from_text, at_step, tmp_path):
    unbroken = from_text(out="unbroken")
    SPOKEN.clear()
    at_step(3, crash)
    with pytest.raises(ZeroDivisionError):
        from_text("checkpoint.every_n_steps=1")
    shutil.rmtree(tmp_path / "cache")
    resumed = from_text()
    assert_same_run(tmp_path)
    assert all(resumed[key] and resumed[key] == unbroken[key] for key in ("joined", "terms", "changes"))
    with pytest.raises(InputError, match=r"holds another run: data\.text or its voices changed"):
        from_text(text="no\n")
    assert not SPOKEN


def test_it_combines_with_recordings_and_real_speech_is_scored(from_text, manifest, tmp_path, capsys):
    rows = [row | {"text": row["text"].upper()} for row in read_jsonl(manifest)]
    train, test = write_rows(manifest, rows[:16]), write_rows(tmp_path / "test.jsonl", rows[16:])
    report = from_text(f"data.train={train}", f"data.val={test}")
    spoken = read_jsonl(tmp_path / "run/speech/train.jsonl")
    assert report["num_train_rows"] == len(spoken) + 16 and report["is_restyled"]
    assert report["terms"]["sets"]["data.val"]["after"]["num_occurrences"] == 1
    assert report["changes"]["num_utterances"] == 4 and not report["changes"]["is_synthetic"]
    assert "No real speech" not in capsys.readouterr().out
    assert json.loads((tmp_path / "run/run.json").read_text())["settings"]["model.freeze"] == []


def test_spoken_text_does_not_weaken_the_replay(from_text, manifest, monkeypatch):
    def label_replay(_, train_seconds):
        raise ZeroDivisionError(train_seconds)

    monkeypatch.setattr(Distillation, "label_replay", label_replay)
    rows = read_jsonl(manifest)
    train, val = write_rows(manifest, rows[:16]), write_rows(manifest.with_name("val.jsonl"), rows[16:])
    recorded = sum(row.cut.duration for row in read_rows(train, with_text=True))
    for overrides, seconds in (([], 0), ([f"data.train={train}", f"data.val={val}"], recorded)):
        with pytest.raises(ZeroDivisionError) as raised:
            from_text(*overrides)
        assert raised.value.args[0] == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        ("\n", [], "has no terms or sentences"),
        ("yes\nno\n東京\n", [], r"cannot speak '東京' \(.*terms.txt line 3\)\. Respell each"),
        ("Это не по-английски.\n", ["data.language=en"], "cannot speak 1 sentence"),
        ("yes\n", ["data.voices=[hans]"], "The voice hans speaks de, not en. Set data.language"),
        ("yes\n", ["data.synthesizer=tone"], "data.synthesizer: .*tones"),
        ("yes\n", ["data.synthesizer=piper"], r"pip install 'nemo_like\[synthesis\]'"),
    ],
)
def test_bad_input_is_named_before_anything_is_spoken(
    text, overrides, message, from_text, tmp_path, monkeypatch
):
    monkeypatch.setattr(piper, "find_spec", lambda _: None)
    with pytest.raises(InputError, match=message):
        from_text(*overrides, text=text)
    assert not SPOKEN and not (tmp_path / "run").exists()


def test_real_speech_decides_whether_a_term_was_learnt():
    def heard(*pairs):
        return [Utterance(str(place), *pair, "en") for place, pair in enumerate(pairs)]

    said = ["Ask Ng.", "Ask Uncas.", "Ask Dinah.", "At dinner."]
    before = heard(*((text, "Ask him.") for text in said))
    after = heard(*zip(said, ["Ask Ng.", "Ask Uncas.", "Ask Diana.", "At Dinah."], strict=True))
    real = heard(("so ng said", "So Ing said."))
    found = compare_terms(["Ng", "Uncas", "Dinah"], {"synthetic": (before, after), "data.test": (real, real)})
    old, new = found["sets"]["synthetic"].values()
    assert (old["num_found"], old["num_false_alarms"], new["num_found"], new["num_false_alarms"]) == (
        0,
        0,
        2,
        1,
    )
    assert found["not_learnt"] == ["Ng", "Dinah"]
