import re
import sys
import textwrap

import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st

import nemo_like
from nemo_like.export import verify
from nemo_like.export.report import cautions
from nemo_like.export.runtime import Runtime
from nemo_like.export.verify import is_same_text
from nemo_like.formats import whisper_hf
from nemo_like.training.build_model import add_languages
from tests.export.test_ctranslate2 import random_whisper
from tests.helpers import DEMO, make_rows, read_jsonl, sound, write_rows, write_wav

DIFFERENCE = {"where": "row 1", "ours": "a", "theirs": "b"}


def run_printed_call(out, audio_path):
    names = {"audio": soundfile.read(audio_path, dtype="float32")[0]}
    exec(textwrap.dedent(re.search(r"Load it with:\n((?:  .*\n)+)", out)[1]), names)
    return names["text"].strip()


def report_of(model, out, **settings):
    reports = []
    nemo_like.export(model, out, on_report=reports.append, **settings)
    return reports[0]


def test_the_printed_call_brings_the_models_own_suppressed_tokens(cli, tmp_path):
    model = nemo_like.load("openai/whisper-tiny", device="cpu")
    stock = model.transcribe(verify.BUNDLED_CLIP, language="en", precision="fp32").text
    model.suppressed_tokens += model.tokenizer.encode("nurse")
    add_languages(model, ["tw"], lambda code: ["text"], 0)
    model.save(tmp_path / "saved")
    out = tmp_path / "it's here"
    code, printed, messages = cli(
        "export", tmp_path / "saved", out, "--to", "ctranslate2", "--language", "en"
    )
    assert code == 0 and "warning" not in messages and "ask for tw as language='su'" in printed
    assert re.search(r"faster-whisper [\d.]+ on the bundled clip: the same greedy text", printed)
    text = run_printed_call(printed, verify.BUNDLED_CLIP)
    assert "nurse" in stock and "nurse" not in text and "before lunch" in text
    assert "ask for tw as language='su'" in (out / "README.md").read_text()


def test_canary_is_compared_on_data_with_each_rows_languages(cli, canary_run, tmp_path):
    run, manifest = canary_run
    rows = [
        row | {"audio_filepath": str(manifest.parent / row["audio_filepath"])} for row in read_jsonl(manifest)
    ]
    data = write_rows(
        tmp_path / "check.jsonl", [rows[17], rows[0], {"audio_filepath": "gone.wav", "text": "a"}]
    )
    code, printed, messages = cli("export", run, tmp_path / "out", "--to", "transformers", "--check", data)
    assert code == 0 and "gone.wav" in messages
    assert "for 2 of 2" in printed and "WER 0.00% in transformers, 0.00% in nemo_like" in printed
    assert "No long recording was scored" in printed
    assert run_printed_call(printed, rows[17]["audio_filepath"]) == "Nein."
    card = (tmp_path / "out/README.md").read_text()
    assert "for 2 of 2" in card and str(tmp_path.parent) not in card and "Nein" not in card


@pytest.mark.parametrize("to", ["transformers", "ctranslate2"])
@pytest.mark.parametrize("layout", [{"added": ["tw"]}, {"multilingual": False}], ids=["added", "english"])
def test_an_endless_text_is_compared_as_far_as_both_go(tmp_path, to, layout):
    model = random_whisper(tmp_path / "in", max_target_positions=48, **layout)
    clips = report_of(model, tmp_path / "out", to=to)["clips"]
    assert clips["same"] + clips["same_if_padded"] == 1


def test_a_wrong_weight_is_found(tmp_path, monkeypatch, caplog):
    def write_wrongly(path, tensors):
        name = "model.decoder.layers.0.fc1.weight"
        write(path, tensors | {name: torch.flip(tensors[name], [0])})

    write = whisper_hf.write_tensors
    monkeypatch.setattr(whisper_hf, "write_tensors", write_wrongly)
    model = random_whisper(tmp_path / "in", max_target_positions=48)
    assert report_of(model, tmp_path / "out", to="transformers")["clips"]["same"] == 0
    assert "transformers gave another text than ours for 1 clip" in caplog.text


def test_clips_are_joined_to_score_the_runtimes_own_defaults(whisper_tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(verify, "MAX_CLIPS", 1)
    monkeypatch.setattr(verify, "_JOINED_SECONDS", 30)
    rows = [
        row | {"audio_filepath": str(DEMO / row["audio_filepath"])} for row in read_jsonl(DEMO / "test.jsonl")
    ]
    report = report_of(
        whisper_tiny, tmp_path / "out", to="ctranslate2", check=write_rows(tmp_path / "a.jsonl", rows[::2])
    )
    assert report["clips"]["same"] + report["clips"]["same_if_padded"] == 1
    long = report["recordings"]
    assert long["from"] == "joined" and long["seconds"] > 30 and "beam_size" not in long["call"]
    assert 0 < long["their_wer"] < 70 and 0 < long["our_wer"] < 70


@pytest.mark.parametrize(
    ("figures", "warning"),
    [
        ({"our_wer": 8.0, "their_wer": 8.5}, None),
        ({"our_wer": 8.0, "their_wer": 31.0}, "WER 31.00% in NeMo, 8.00% in nemo_like"),
        ({"our_wer": 8.0, "their_wer": 6.5}, None),
        ({"our_wer": 83.0, "their_wer": 5.0}, "worse on long recordings in nemo_like than with"),
        ({"our_wer": None, "their_wer": None, "drift": 5.0}, None),
        ({"our_wer": None, "their_wer": None, "drift": 45.0}, "45.00% of the words differ"),
    ],
)
def test_worse_long_recordings_get_a_warning_with_the_figures(figures, warning):
    report = {"runtime": "NeMo", "is_tuned_whisper": False, "recordings": {"from": "rows", **figures}}
    assert [warning in caution for caution in cautions(report)] == [True] * bool(warning)


@pytest.mark.parametrize(
    ("precision", "figures", "warning"),
    [
        ("fp32", {"differences": [DIFFERENCE]}, "another text than ours for 1 clip"),
        ("q8_0", {"differences": [DIFFERENCE]}, None),
        ("q8_0", {"differences": [DIFFERENCE], "drift": 60.0}, "another text than ours for 1 clip"),
        ("q5_0", {"their_wer": 12.0}, "8.00% in nemo_like. Without --quantize it scores 8.25%"),
        ("fp32", {"our_wer": 83.0, "their_wer": 5.0}, "worse on clips in nemo_like than in NeMo"),
    ],
)
def test_clips_warn_of_a_gap_either_way_and_not_of_rounding(precision, figures, warning):
    usual = {"from": "rows", "our_wer": 8.0, "their_wer": 8.0, "drift": 2.0, "same_if_padded": 0}
    report = {"runtime": "NeMo", "precision": precision, "clips": usual | {"differences": []} | figures}
    found = "\n".join(cautions(report | {"quantizing": {"wer_before": 8.25}}))
    assert warning in found if warning else not found


def test_long_recordings_with_no_text_give_clips_and_a_drift(tiny, tmp_path):
    write_wav(tmp_path / "data/long.wav", sound(31))
    report = report_of(tiny, tmp_path / "out", to="transformers", check=tmp_path / "data", language="de")
    assert (report["clips"]["from"], report["clips"]["seconds"]) == ("starts", 30)
    assert report["recordings"]["our_wer"] is None and "<|de|>" in report["recordings"]["call"]


@pytest.mark.parametrize("rows", [None, [{"audio_filepath": "gone.wav"}], "other language"])
def test_unusable_data_is_refused_before_anything_is_written(cli, tiny, tmp_path, rows):
    if rows == "other language":
        rows = [row | {"lang": "fr"} for row in make_rows(tmp_path, 2)]
    data = tmp_path / "a.jsonl" if rows is None else write_rows(tmp_path / "a.jsonl", rows)
    code, _, messages = cli("export", tiny, tmp_path / "out", "--to", "transformers", "--check", data)
    assert code == 2 and "a.jsonl" in messages and not (tmp_path / "out").exists()


def test_a_missing_runtime_is_named_and_the_call_is_still_shown(cli, canary_run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "nemo", None)
    code, printed, _ = cli("export", canary_run[0], tmp_path / "a.nemo", "--to", "nemo")
    assert code == 0 and "Could not compare it with ours: NeMo is not installed" in printed
    assert "restore_from" in printed and [path.name for path in tmp_path.iterdir()] == ["a.nemo"]


def test_a_runtime_that_fails_gives_exit_code_1_and_a_whole_export(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(Runtime, "run", lambda *_: 1 / 0)
    code, printed, messages = cli("export", tiny, tmp_path, "--to", "ctranslate2")
    assert code == 1 and "Could not compare" in printed and "division by zero" in messages
    assert (tmp_path / "model.bin").exists()


@given(st.text("abé字 ", min_size=1).filter(str.strip), st.text("ab字", min_size=1))
def test_a_text_and_its_continuation_agree_only_if_it_was_cut_off(text, more):
    assert is_same_text(text + more, f" {text}\ufffd", truncated=True)
    assert not is_same_text(text + more, text)
    assert not is_same_text(text, "", truncated=True)
    assert not is_same_text(f"x{text}", f"y{text}{more}", truncated=True)
