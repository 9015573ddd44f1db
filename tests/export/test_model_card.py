import json
import shutil

import pytest
import torch
import yaml
from huggingface_hub import ModelCard, constants

import nemo_like
from nemo_like.export.model_card import provenance_of
from tests.helpers import ROOT

STORED_RUN = ROOT / "tests/stored/3/plain_run"


def card_of(model, out):
    nemo_like.export(model, out, to="nemo", check=False)
    return ModelCard((out / "README.md").read_text(encoding="utf-8"))


def copy_run(folder, pretrained, **additions):
    shutil.copytree(STORED_RUN, folder)
    settings = yaml.safe_load((folder / "config.yaml").read_text())
    settings["model"] |= {"pretrained": pretrained and str(pretrained), "later_setting": "secret"}
    settings["data"] |= {"train": [{"path": "/secret/a.jsonl", "name": "secret"}], "replay": "secret"}
    (folder / "config.yaml").write_text(yaml.safe_dump(settings | {"out": "secret"}))
    report = json.loads((folder / "report.json").read_text())
    (folder / "report.json").write_text(json.dumps(report | additions))
    return folder


@pytest.mark.parametrize("inside", [".", "model"])
def test_a_runs_card_has_its_figures_and_none_of_its_paths_or_texts(tmp_path, inside):
    general = {"measure": "drift", "before": {"wer": 0.0}, "after": {"wer": 4.25, "num_utterances": 40}}
    examples = [{"reference": "secret", "before": "secret", "after": "secret"}]
    additions = {"general": general, "examples": examples, "train_seconds": 3725, "blend": {"share": 0.7}}
    run = copy_run(tmp_path / "secret", "openai/whisper-tiny", **additions)
    card = card_of(run / inside, tmp_path / "out")
    assert (card.data.base_model, card.data.license) == ("openai/whisper-tiny", "apache-2.0")
    assert (card.data.pipeline_tag, card.data.language) == ("automatic-speech-recognition", ["en"])
    assert {result.metric_type: result.metric_value for result in card.data.eval_results} == {
        "wer": 100.0,
        "cer": 100.0,
    }
    for fact in ("8 rows, 1:02:05 of audio", "optim.lr: 0.03", "model.window: fit", "4.25%", "70% trained"):
        assert fact in card.text
    for private in ("secret", "jsonl", str(tmp_path), "go on", "1/2", "model.prompt"):
        assert private not in card.content


def test_agreement_with_a_teacher_is_not_called_wer(tmp_path):
    scores = {"measure": "agreement", "before": {"agreement": 61.0}, "after": {"agreement": 78.5}}
    teacher = {"pretrained": "/secret", "num_labels": 8}
    run = copy_run(tmp_path / "run", "openai/whisper-tiny", validation=scores, test=None, teacher=teacher)
    card = card_of(run, tmp_path / "out")
    assert "Agreement with the teacher | 61.00% | 78.50%" in card.text and "text of 8 rows" in card.text
    assert not card.data.eval_results and "WER" not in card.text and "secret" not in card.content


def test_figures_on_spoken_text_are_called_synthetic(tmp_path):
    run = copy_run(tmp_path / "run", "openai/whisper-tiny", test=None, terms={"not_learnt": ["secret"]})
    card = card_of(run, tmp_path / "out")
    assert "| Validation data (all or partly synthetic) |" in card.text and "made from text" in card.text
    assert not card.data.eval_results and "secret" not in card.content


def test_the_base_is_followed_through_earlier_runs_to_its_cached_card(tmp_path, monkeypatch):
    repo = tmp_path / "hub/models--someone--base"
    (repo / "snapshots/abc").mkdir(parents=True)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text("abc")
    lines = ["\ufeff---", "license: other", "license_name: own-terms", "license_link: LICENSE", "---", "Text"]
    (repo / "snapshots/abc/README.md").write_bytes("\r\n".join(lines).encode())
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    for name, start in {"by-id": "someone/base", "by-path": repo / "snapshots/abc"}.items():
        second = copy_run(tmp_path / name / "2", copy_run(tmp_path / name / "1", start) / "model")
        data = card_of(second, tmp_path / name / "out").data
        assert (data.base_model, data.license_name, data.license_link) == ("someone/base", "own-terms", None)


def test_an_adapter_has_the_base_that_it_names(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "openai/whisper-tiny"}')
    found = provenance_of(tmp_path)
    assert (found.base, found.licence, found.is_trained) == (
        "openai/whisper-tiny",
        {"license": "apache-2.0"},
        True,
    )


def test_a_base_folder_that_has_gone_is_not_taken_for_a_hub_id(tmp_path):
    card = card_of(copy_run(tmp_path / "run", "secret/base"), tmp_path / "out")
    assert "secret" not in card.content and "licence is not known" in card.text and not card.data.license


def test_results_are_claimed_only_for_the_weights_that_were_measured(tmp_path):
    run = copy_run(tmp_path / "run", "openai/whisper-tiny")
    model = nemo_like.load(run, device="cpu")
    assert card_of(model, tmp_path / "loaded").data.eval_results
    with torch.no_grad():
        model.network.decoder.embedding[-1] += 1
    for name, source in {"changed": model, "last": run / "checkpoints/last.ckpt"}.items():
        card = card_of(source, tmp_path / name)
        assert card.data.license == "apache-2.0" and not card.data.eval_results
        assert "no measured results" in card.text


def test_a_damaged_report_does_not_stop_the_export(tmp_path, caplog):
    (copy_run(tmp_path / "run", None) / "report.json").write_text("{")
    assert "trained from scratch" in card_of(tmp_path / "run", tmp_path / "out").text
    assert "report.json is damaged" in caplog.text
