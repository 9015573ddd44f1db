import dataclasses
import json
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lhotse import CutSet

import nemo_like
from nemo_like import InputError
from nemo_like.data.cuts import slots_of, with_fields
from nemo_like.data.dataset import collate, tokenize
from nemo_like.data.sources import read_rows
from nemo_like.text.canary import CanaryPrompt
from nemo_like.text.sentencepiece import learn_pieces, text_processor
from nemo_like.training.build_model import balanced_sample, build_network
from tests.helpers import (
    PLAIN_TRAINING,
    RATE,
    ROOT,
    SMALL_CANARY,
    assert_close,
    make_rows,
    same_weights,
    sound,
    write_rows,
)
from tests.training.runs import compose_settings


def test_one_model_learns_to_transcribe_and_translate(canary_run, cli):
    code, out, _ = cli("evaluate", *canary_run, "--json")
    scores = json.loads(out)
    assert (code, scores["wer"], scores["bleu"], scores["chrf"], scores["num_translations"]) == (
        0,
        0,
        100,
        100,
        16,
    )
    assert "BLEU     100.00" in cli("evaluate", *canary_run)[1]


def test_slots_come_from_flags_and_keywords(canary, canary_run, cli):
    run, audio = canary_run[0], canary_run[1].with_name("1.wav")
    assert canary.transcribe(audio, language="en", target_language="de", pnc=True).text == "Nein."
    assert cli("transcribe", run, audio, "--language", "EN", "--slot", "pnc=Yes")[:2] == (0, "No.\n")
    code, _, err = cli("transcribe", run, audio)
    assert code == 1 and "1.wav: it has no language" in err and "source_lang" in err and "de en" in err
    for slot in ("pnc=perhaps", "punctuation=no", "beam=3", "pnc"):
        assert cli("transcribe", run, audio, "--language", "en", "--slot", slot)[0] == 2
    with pytest.raises(InputError, match="Shorten its context"):
        canary.transcribe(audio, language="en", decodercontext="No. " * 200)


@pytest.fixture(scope="module")
def encoder(canary_run):
    return nemo_like.load(canary_run[0], device="cpu").network.encoder.requires_grad_(False)


@settings(max_examples=30)
@given(st.lists(st.integers(1, 200) | st.integers(2_000, 20_000), min_size=2, max_size=3))
def test_padding_never_changes_a_clips_result(encoder, lengths):
    def encode(clips):
        return encoder(*encoder.extract(*collate(clips, 0.0, torch.float32), "fit"))

    clips = [sound(length / RATE, seed) for seed, length in enumerate(lengths)]
    together, sizes = encode(clips)
    for row, clip in enumerate(clips):
        alone, [size] = encode([clip])
        assert_close(together[row, : sizes[row]], alone[0, :size])


def test_long_audio_is_chunked_at_30_to_40_seconds(canary):
    assert canary.prompt.chunk_seconds == (30, 40)
    assert canary.transcribe(sound(41), RATE, language="en").language == "en"


def test_canary_180m_has_the_released_size():
    with torch.device("meta"):
        network = build_network(compose_settings("model=canary_180m", "data.train=t", "out=o").model, 5_248)
    assert sum(parameter.numel() for parameter in network.parameters()) == 182_643_840


def test_the_tokenizers_sample_is_bounded_balanced_and_covers_every_character():
    numbers = {"en": range(300_000), "de": range(-5_000, 0), "ja": []}
    sample = balanced_sample(numbers, {"en": set("aŋ"), "de": {"b"}}, lambda n, _: "b" if n < 0 else f"a{n}")
    assert len(sample) <= 100_020 and sample.count("b") == 50_001 and "ŋ" in sample


@pytest.fixture
def train(tmp_path):
    def run(rows, *overrides, out="run"):
        manifest = write_rows(tmp_path / "m.jsonl", rows)
        return nemo_like.train(
            f"data.train={manifest}", "trainer.max_steps=2", *overrides, out=tmp_path / out
        )

    return run


def test_unknown_characters_and_contradicted_switches_are_shown_before_training(
    train, canary_run, tmp_path, caplog
):
    rows = make_rows(tmp_path, 4, ["Yes ŋŋ.", "no", "No.", "No ŋ."])
    rows[2]["pnc"] = "no"
    train(rows, f"model.pretrained={canary_run[0]}", f"data.val={canary_run[1]}")
    assert "would train as <unk>: 'ŋ' 3 times" in caplog.text
    assert "pnc is on for 1 row whose text has no capitals" in caplog.text and "m.jsonl row 2" in caplog.text
    assert "pnc is off for 1 row" in caplog.text


def test_a_given_tokenizer_is_used(train, canary, canary_run, tmp_path):
    (tmp_path / "own.model").write_bytes(learn_pieces(["yes no go on 1/2 zebra"], 30).SerializeToString())
    rows = make_rows(tmp_path, 4)
    train(rows, SMALL_CANARY, f"model.tokenizer={tmp_path / 'own.model'}", "model.prompt=canary")
    assert nemo_like.load(tmp_path / "run").tokenizer.unknown_characters("zebra q") == ["q"]
    train(rows, SMALL_CANARY, f"model.tokenizer={canary_run[0]}", out="borrowed")
    assert nemo_like.load(tmp_path / "borrowed").tokenizer.files() == canary.tokenizer.files()


def test_time_tokens_are_special_only_where_a_row_asks_for_them(train, tmp_path):
    rows = [row | {"timestamp": "yes"} for row in make_rows(tmp_path, 4, ["<|0|> go <|3|>"])]
    assert train(rows, SMALL_CANARY)["validation"]["before"]["num_words"] == 1
    model = nemo_like.load(tmp_path / "run")
    for switch in (True, False):
        ids = model.prompt.encode_text("<|0|> go", "en", model.prompt.resolve({"timestamp": switch}))
        assert (model.tokenizer.token_id("<|0|>") in ids) == switch


def test_a_run_from_scratch_repeats_exactly(train, tmp_path):
    rows = make_rows(tmp_path, 8)
    for out in ("run", "again", "again"):
        train(rows, SMALL_CANARY, out=out)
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
def test_a_bad_architecture_is_named(train, tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        train(make_rows(tmp_path, 4), SMALL_CANARY, override)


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


def test_a_new_tokenizer_writes_text_as_it_is():
    text = "你好，世界？ 5 m² <unk> …"
    learnt = learn_pieces(balanced_sample({"zh": [0]}, {"zh": set(text)}, lambda *_: text), 40)
    processor = text_processor(learnt)
    assert processor.decode(processor.encode(text)) == text


def test_the_next_command_asks_for_the_prompt_that_was_trained(train, tmp_path, capsys):
    rows = [row | {"lang": "de", "task": "translate", "pnc": "no"} for row in make_rows(tmp_path, 4)]
    train(rows, SMALL_CANARY)
    assert capsys.readouterr().out.endswith("--language de --target-language en --slot pnc=False\n")


def test_overrides_displace_a_rows_task_target_and_supervision_language(canary, canary_run):
    cut = read_rows(canary_run[1], with_text=True)[-1].cut
    cut.supervisions[0].language = "unknown"
    assert tokenize(cut, canary.tokenizer, canary.prompt).transcript == canary.tokenizer.encode(
        "Eine Hälfte?"
    )
    assert nemo_like.transcribe(canary, CutSet.from_cuts([cut]), task="asr")[0]["pred_text"] == "One half?"
    first = CanaryPrompt(canary.tokenizer, languages=["en", "de"])
    assert first.resolve(slots_of(with_fields(cut, taskname="asr"), {"target_lang": "de"}))["task"] is None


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
