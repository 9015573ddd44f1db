import json
import shutil

import pytest
import torch
import transformers

import nemo_like
from nemo_like import InputError
from nemo_like.data.cuts import slots_of
from nemo_like.export.runtime import task_of
from nemo_like.training.distill.replay import shipped_test_rows
from tests.formats.test_load import write_adapter
from tests.helpers import PLAIN_TRAINING, RATE, make_rows, sound, write_rows

EN, DE, TRANSLATE, TRANSCRIBE, NO_TIMES = 258, 259, 262, 263, 267
STOCK = {"forced_decoder_ids": [[1, None], [2, TRANSCRIBE]]}


def forced(language, task=TRANSCRIBE):
    return {"forced_decoder_ids": [[1, language], [2, task], [3, NO_TIMES]]}


@pytest.fixture
def saved_with(tiny, tmp_path):
    def save(generation, config=None):
        folder = shutil.copytree(tiny, tmp_path / "tuned")
        for name, changes in (("generation_config.json", generation), ("config.json", config or {})):
            (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))
        return folder

    return save


def defaults(model):
    return model.prompt.default_language, model.prompt.default_task


def request(model, **flags):
    text = model.transcribe(sound(1), RATE, keep_special_tokens=True, vad=False, **flags).text
    return text.removeprefix("<|startoftranscript|>").partition("<|notimestamps|>")[0]


@pytest.mark.parametrize(
    ("generation", "config", "expected"),
    [
        *(({"language": name}, {}, ("de", None)) for name in ("de", "german", "German", "<|de|>", ["de"])),
        ({"language": "ja", "task": "translate"} | forced(DE), forced(EN), ("ja", "translate")),
        ({"language": None, "task": "translate"} | STOCK, {}, (None, "translate")),
        ({"language": ["de", "ja"], "task": "transcribe"}, {}, (None, None)),
        (forced(DE), forced(EN), ("de", None)),
        (forced(DE, TRANSLATE), {}, ("de", "translate")),
        (forced(None, TRANSLATE), {}, (None, "translate")),
        ({"forced_decoder_ids": [[1, TRANSLATE], [2, NO_TIMES]]}, {}, (None, "translate")),
        (forced(EN), {}, ("en", None)),
        (STOCK, forced(DE), ("de", None)),
        (STOCK, forced(EN), (None, None)),
        ({"forced_decoder_ids": None}, forced(EN), (None, None)),
        (forced(EN) | {"_from_model_config": True}, forced(EN), (None, None)),
        ({"language": "de", "is_multilingual": False}, {}, (None, None)),
    ],
)
def test_each_way_to_save_a_language_and_task(saved_with, generation, config, expected):
    assert defaults(nemo_like.load(saved_with(generation, config))) == expected


def test_a_stock_model_still_detects_the_language(whisper_tiny):
    assert defaults(whisper_tiny) == (None, None)


def test_a_language_that_the_model_lacks_is_named(saved_with, caplog):
    assert defaults(nemo_like.load(saved_with({"language": "klingon"}))) == (None, None)
    assert "generation_config.json" in caplog.text and "klingon" in caplog.text


def test_flags_outrank_what_was_saved(saved_with):
    model = nemo_like.load(saved_with({"language": "de", "task": "translate"}))
    assert request(model) == "<|de|><|translate|>"
    assert request(model, language="ja") == "<|ja|><|translate|>"
    assert request(model, language="en") == "<|en|><|translate|>"
    assert request(model, task="transcribe") == request(model, target_language="de") == "<|de|><|transcribe|>"
    with pytest.raises(InputError, match="cannot translate into ja"):
        request(model, target_language="ja")


def test_rows_outrank_what_was_saved(saved_with, tmp_path):
    fields = [{}, {"lang": "ja"}, {"target_lang": "hi"}, {"target_lang": "en"}]
    rows = [row | {"lang": None} | own for row, own in zip(make_rows(tmp_path, 4), fields, strict=True)]
    manifest, out = write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "out.jsonl"
    nemo_like.transcribe(saved_with({"language": "de"}), manifest, output=out)
    assert [json.loads(line)["language"] for line in out.read_text().splitlines()] == ["de", "ja", "hi", "de"]


def test_saving_and_exporting_keep_them(saved_with, tmp_path):
    model = nemo_like.load(saved_with(forced(DE, TRANSLATE)))
    model.save(tmp_path / "saved")
    out = nemo_like.export(tmp_path / "saved", tmp_path / "out", to="transformers", check=False)
    assert defaults(nemo_like.load(out)) == ("de", "translate")
    theirs = transformers.WhisperForConditionalGeneration.from_pretrained(out)
    found = theirs.generate(torch.zeros(1, 80, 3000), max_new_tokens=1, return_dict_in_generate=True)
    assert found.sequences[0, 1:4].tolist() == [DE, TRANSLATE, NO_TIMES]


def test_an_exports_call_asks_for_the_task_that_was_saved(saved_with):
    prompt = nemo_like.load(saved_with({"language": "en", "task": "translate"})).prompt
    assert task_of(prompt.resolve({})) == "translate"
    assert task_of(prompt.resolve({"task": "transcribe"})) == "transcribe"


def test_an_adapter_has_its_bases_unless_it_was_saved_with_others(saved_with, tmp_path):
    adapter = write_adapter(tmp_path / "out" / "checkpoint-9", saved_with({"language": "de"}))
    assert defaults(nemo_like.load(adapter)) == ("de", None)
    (adapter.parent / "generation_config.json").write_text('{"language": "hindi"}')
    assert defaults(nemo_like.load(adapter)) == ("hi", None)


@pytest.mark.parametrize(
    ("trained", "expected"),
    [
        ([{}], ("de", "translate")),
        ([{"source_lang": "ja", "target_lang": "ja"}], ("ja", None)),
        ([{"task": "transcribe"}, {"source_lang": "ja"}], (None, "translate")),
    ],
)
def test_training_changes_the_defaults_that_it_makes_untrue(saved_with, model, trained, expected):
    tuned = nemo_like.load(saved_with(forced(DE, TRANSLATE)))
    for one in (tuned, model):
        one.prompt.follow_training(trained)
    assert (defaults(tuned), defaults(model)) == (expected, (None, None))


@pytest.mark.parametrize(("given", "expected"), [(None, "de"), ("ja", "ja")])
def test_training_uses_the_saved_language_unless_another_is_set(saved_with, tmp_path, given, expected):
    manifest = write_rows(tmp_path / "rows.jsonl", [row | {"lang": None} for row in make_rows(tmp_path, 8)])
    settings = {"model.pretrained": saved_with({"language": "de"}), "data.train": manifest}
    settings |= {"data.val": manifest, "data.language": given, "trainer.max_steps": 2}
    nemo_like.train(PLAIN_TRAINING, settings, out=tmp_path / "run")
    report = json.loads((tmp_path / "run/report.json").read_text())
    assert report["main_prompt"] == {"source_lang": expected}
    assert defaults(nemo_like.load(tmp_path / "run/checkpoints/last.ckpt")) == (expected, None)


def test_a_row_whose_target_is_its_language_is_not_translated(saved_with, tmp_path):
    rows = [row | {"lang": "de", "target_lang": "de"} for row in make_rows(tmp_path, 1)]
    manifest, out = write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "out.jsonl"
    folder = saved_with({"task": "translate"})
    nemo_like.transcribe(folder, manifest, output=out, language="ja", keep_special_tokens=True, vad=False)
    assert "<|ja|><|transcribe|>" in out.read_text()


def test_a_model_that_translates_still_aligns_the_spoken_words(saved_with, tmp_path):
    model = nemo_like.load(saved_with({"language": "de", "task": "translate"}))
    manifest = write_rows(tmp_path / "rows.jsonl", [row | {"lang": None} for row in make_rows(tmp_path, 1)])
    assert "translation" not in str(nemo_like.align(model, manifest, tmp_path / "out.jsonl"))
    assert defaults(model) == ("de", "translate")


def test_the_shipped_speech_is_scored_as_transcripts(saved_with):
    model = nemo_like.load(saved_with({"task": "translate"}))
    slots = [model.prompt.resolve(slots_of(row.cut)) for row in shipped_test_rows(model)]
    assert slots and all(one["target_lang"] == one["source_lang"] for one in slots)
