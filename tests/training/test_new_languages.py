import pytest
import torch
import transformers

import nemo_like
from nemo_like import InputError
from nemo_like.training.build_model import add_languages
from tests.helpers import PLAIN_TRAINING, RATE, make_rows, make_whisper, sound, write_rows


@pytest.mark.parametrize(
    ("entry", "related"), [("tw", ["en", "de", "ja", "hi"]), ({"code": "tw", "like": "de"}, ["de"])]
)
def test_whisper_gains_a_token_among_the_languages_and_the_old_ones_keep_their_meaning(
    model, tiny, entry, related
):
    old = nemo_like.load(tiny)
    add_languages(model, [entry], lambda code: [], 0)
    before, after = old.network.decoder.embedding, model.network.decoder.embedding
    new = model.tokenizer.token_id("<|tw|>")
    assert new == old.tokenizer.token_id("<|hi|>") + 1 < model.tokenizer.token_id("<|translate|>")
    assert torch.equal(after[:new], before[:new]) and len(after) == len(before) + 1
    for token, old_id in old.tokenizer.special_ids.items():
        assert torch.equal(after[model.tokenizer.token_id(token)], before[old_id])
    torch.testing.assert_close(
        after[new], before[[old.tokenizer.token_id(f"<|{c}|>") for c in related]].mean(0)
    )


def test_suppressed_tokens_move_with_their_ids(model):
    model.suppressed_tokens = [5, model.tokenizer.token_id("<|transcribe|>")]
    add_languages(model, ["tw", "ee", "en"], lambda code: [], 0)
    assert model.suppressed_tokens == [5, model.tokenizer.token_id("<|transcribe|>")]
    assert model.prompt.languages[-2:] == ("tw", "ee")


@pytest.mark.parametrize("entry", ["tw", {"code": "tw", "replace": "yo"}], ids=["new", "taken over"])
def test_the_released_tokenizer_exports_with_a_new_language(tmp_path, entry):
    ours = nemo_like.load("openai/whisper-tiny", device="cpu")
    add_languages(ours, [entry], lambda code: [], 0)
    assert ours.network.decoder.config.vocab_size == (51_866 if entry == "tw" else 51_865)
    out = nemo_like.export(ours, tmp_path, to="transformers", check=False)
    assert nemo_like.load(out).prompt.settings() == ours.prompt.settings()
    processor, theirs = (
        transformers.AutoProcessor.from_pretrained(out),
        transformers.AutoModelForSpeechSeq2Seq.from_pretrained(out),
    )
    first_time = processor.tokenizer.convert_tokens_to_ids("<|0.00|>")
    assert (
        first_time
        == theirs.generation_config.no_timestamps_token_id + 1
        == ours.tokenizer.token_id("<|0.00|>")
    )
    features = processor(sound(1), sampling_rate=RATE, return_tensors="pt").input_features
    found = theirs.generate(
        features, language="<|tw|>", max_new_tokens=2, return_dict_in_generate=True
    ).sequences
    assert found[0, :4].tolist() == ours.prompt.encode(ours.prompt.resolve({"source_lang": "tw"}))


@pytest.mark.parametrize("family", ["whisper", "canary"])
def test_the_recipe_teaches_a_language_that_saves_and_reloads(tiny, canary_run, tmp_path, family):
    manifest = write_rows(
        tmp_path / "tw.jsonl", [row | {"lang": "tw"} for row in make_rows(tmp_path, 8, ["ɛyɛ", "ɔdɔ"])]
    )
    settings = {"model.pretrained": tiny if family == "whisper" else canary_run[0], "data.train": manifest}
    settings |= {"data.val": manifest, "optim.lr": 5e-3, "trainer.max_steps": 99}
    with pytest.raises(InputError, match=r"row 1: lang.* is 'tw'.*model\.add_languages"):
        nemo_like.train(settings, out=tmp_path / "run")
    report = nemo_like.train(
        settings, PLAIN_TRAINING, "model.add_languages=[tw]", "recipe=[new_language]", out=tmp_path / "run"
    )
    assert report["metric"] == "cer"
    # Whisper learns to detect it too.
    language = None if family == "whisper" else "tw"
    found = nemo_like.load(tmp_path / "run").transcribe(tmp_path / "1.wav", language=language)
    assert (found.text, found.language) == ("ɔdɔ", "tw")


def test_requests_that_cannot_be_met(model, canary, tmp_path):
    make_whisper(tmp_path, multilingual=False)
    for target, entry, message in (
        (model, "Twi!", "two or three letters"),
        (model, {"code": "tw", "like": "ak"}, "like is 'ak'"),
        (nemo_like.load(tmp_path), "tw", "English-only"),
        (canary, "tw", "no text in tw"),
        (canary, {"code": "tw", "replace": "de"}, "Only Whisper"),
    ):
        with pytest.raises(InputError, match=message):
            add_languages(target, [entry], lambda code: [], 100)


def test_rows_with_no_language_are_in_the_one_that_is_added(tiny, tmp_path):
    manifest = write_rows(tmp_path / "m.jsonl", [row | {"lang": None} for row in make_rows(tmp_path, 4)])
    settings = {
        "model.pretrained": tiny,
        "data.train": manifest,
        "trainer.max_steps": 1,
        "out": tmp_path / "run",
    }
    assert nemo_like.train(settings, "model.add_languages=tw")["main_prompt"] == {"source_lang": "tw"}
