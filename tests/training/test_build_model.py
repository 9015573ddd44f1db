"""Languages that are added to a model, and models that are built from scratch."""

import dataclasses
import os
import subprocess
import sys

import pytest
import torch
import transformers

import nemo_like
from nemo_like import InputError
from nemo_like.data.sources import read_rows
from nemo_like.text.sentencepiece import learn_pieces, text_processor
from nemo_like.training.build_model import add_languages, balanced_sample, build_network
from tests.helpers import (
    PLAIN_TRAINING,
    RATE,
    ROOT,
    SMALL_CANARY,
    make_rows,
    make_whisper,
    same_weights,
    sound,
    write_rows,
)
from tests.training.runs import compose_settings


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


def test_canary_180m_has_the_released_size():
    with torch.device("meta"):
        network = build_network(compose_settings("model=canary_180m", "data.train=t", "out=o").model, 5_248)
    assert sum(parameter.numel() for parameter in network.parameters()) == 182_643_840


def test_the_tokenizers_sample_is_bounded_balanced_and_covers_every_character():
    numbers = {"en": range(300_000), "de": range(-5_000, 0), "ja": []}
    sample = balanced_sample(numbers, {"en": set("aŋ"), "de": {"b"}}, lambda n, _: "b" if n < 0 else f"a{n}")
    assert len(sample) <= 100_020 and sample.count("b") == 50_001 and "ŋ" in sample


def test_a_new_tokenizer_writes_text_as_it_is():
    text = "你好，世界？ 5 m² <unk> …"
    learnt = learn_pieces(balanced_sample({"zh": [0]}, {"zh": set(text)}, lambda *_: text), 40)
    processor = text_processor(learnt)
    assert processor.decode(processor.encode(text)) == text


@pytest.fixture
def train_on(tmp_path):
    def run(rows, *overrides, out="run"):
        manifest = write_rows(tmp_path / "m.jsonl", rows)
        return nemo_like.train(
            f"data.train={manifest}", "trainer.max_steps=2", *overrides, out=tmp_path / out
        )

    return run


def test_unknown_characters_and_contradicted_switches_are_shown_before_training(
    train_on, canary_run, tmp_path, caplog
):
    rows = make_rows(tmp_path, 4, ["Yes ŋŋ.", "no", "No.", "No ŋ."])
    rows[2]["pnc"] = "no"
    train_on(rows, f"model.pretrained={canary_run[0]}", f"data.val={canary_run[1]}")
    assert "would train as <unk>: 'ŋ' 3 times" in caplog.text
    assert "pnc is on for 1 row whose text has no capitals" in caplog.text and "m.jsonl row 2" in caplog.text
    assert "pnc is off for 1 row" in caplog.text


def test_a_given_tokenizer_is_used(train_on, canary, canary_run, tmp_path):
    (tmp_path / "own.model").write_bytes(learn_pieces(["yes no go on 1/2 zebra"], 30).SerializeToString())
    rows = make_rows(tmp_path, 4)
    train_on(rows, SMALL_CANARY, f"model.tokenizer={tmp_path / 'own.model'}", "model.prompt=canary")
    assert nemo_like.load(tmp_path / "run").tokenizer.unknown_characters("zebra q") == ["q"]
    train_on(rows, SMALL_CANARY, f"model.tokenizer={canary_run[0]}", out="borrowed")
    assert nemo_like.load(tmp_path / "borrowed").tokenizer.files() == canary.tokenizer.files()


def test_time_tokens_are_special_only_where_a_row_asks_for_them(train_on, tmp_path):
    rows = [row | {"timestamp": "yes"} for row in make_rows(tmp_path, 4, ["<|0|> go <|3|>"])]
    assert train_on(rows, SMALL_CANARY)["validation"]["before"]["num_words"] == 1
    model = nemo_like.load(tmp_path / "run")
    for switch in (True, False):
        ids = model.prompt.encode_text("<|0|> go", "en", model.prompt.resolve({"timestamp": switch}))
        assert (model.tokenizer.token_id("<|0|>") in ids) == switch


def test_a_run_from_scratch_repeats_exactly(train_on, tmp_path):
    rows = make_rows(tmp_path, 8)
    for out in ("run", "again", "again"):
        train_on(rows, SMALL_CANARY, out=out)
    assert same_weights(
        *(nemo_like.load(tmp_path / out / "checkpoints/last.ckpt") for out in ("run", "again"))
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.encoder.widht=8", "widht"),
        ("model.encoder.num_heads=5", "multiple of num_heads"),
        ("model.decoder.num_heads=0", "not valid"),
        ("model.encoder.name=lstm", "no encoder is named 'lstm'"),
        ("model.window=full", "Choose from: fit"),
    ],
)
def test_a_bad_architecture_is_named(train_on, tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        train_on(make_rows(tmp_path, 4), SMALL_CANARY, override)


def test_the_next_command_asks_for_the_prompt_that_was_trained(train_on, tmp_path, capsys):
    rows = [row | {"lang": "de", "task": "translate", "pnc": "no"} for row in make_rows(tmp_path, 4)]
    train_on(rows, SMALL_CANARY)
    assert capsys.readouterr().out.endswith("--language de --target-language en --slot pnc=False\n")


def test_a_new_model_learns_every_language_of_a_mixed_cut(tmp_path):
    cuts = [
        row.cut for row in read_rows(write_rows(tmp_path / "m.jsonl", make_rows(tmp_path, 3)), with_text=True)
    ]
    for cut in cuts:
        [english] = cut.supervisions
        english.language = "en"
        cut.supervisions.append(
            dataclasses.replace(english, start=0.2, duration=0.1, text="schön", language="de")
        )
    path = write_rows(tmp_path / "cuts.jsonl", [cut.to_dict() for cut in cuts])
    report = nemo_like.train(SMALL_CANARY, f"data.train={path}", "trainer.max_steps=1", out=tmp_path / "run")
    assert not report["skipped"]["data.train"] and nemo_like.load(tmp_path / "run").prompt.languages == (
        "de",
        "en",
    )


def test_an_encoder_and_a_prompt_format_from_outside_the_package(tmp_path):
    rows = make_rows(tmp_path, 8, ["yes", "no"])
    rows += [row | {"domain": "phone", "text": row["text"].upper()} for row in rows]
    manifest = write_rows(tmp_path / "m.jsonl", rows)

    def run(*arguments):
        environment = os.environ | {"NEMO_LIKE_PLUGINS": str(ROOT / "examples/own_parts.py")}
        command = [sys.executable, "-m", "nemo_like", *map(str, arguments)]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout

    parts = ["model=scratch", "model.encoder.name=gru", "model.encoder.width=32", "model.prompt=domain"]
    run(
        "train",
        *parts,
        *PLAIN_TRAINING,
        f"data.train={manifest}",
        f"data.val={manifest}",
        "trainer.max_steps=90",
        f"out={tmp_path / 'run'}",
    )
    assert run("transcribe", tmp_path / "run", tmp_path / "1.wav", "--slot", "domain=phone") == "NO\n"
    with pytest.raises(InputError, match=r"no encoder is named 'gru'.*NEMO_LIKE_PLUGINS"):
        nemo_like.load(tmp_path / "run")
