import json
import shutil

import peft
import pytest
import torch
import transformers
from lightning import Trainer

import nemo_like
from nemo_like import InputError, SpeechModule
from nemo_like.inference.prepare import prepare
from tests.helpers import (
    assert_close,
    make_rows,
    make_whisper,
    plain_data,
    same_weights,
    sound,
    write_rows,
)
from tests.training.runs import assert_same_run, crash, last

LORA = ["recipe=[lora,plain]", "model.lora.rank=4", "optim.lr=1e-2", "validation.metric=loss"]
TOKENS = torch.tensor([[257, 258, 263, 70, 71]])


def features_of(model):
    return model.network.encoder.extract(torch.from_numpy(sound(1))[None], torch.tensor([16_000]), "full")[0]


@torch.no_grad()
def logits_of(network, window="full", tokens=TOKENS):
    cross = network.eval().encode(torch.from_numpy(sound(1))[None], torch.tensor([16_000]), window)
    return network.decoder.logits(network.decoder(tokens, cross))


def changed(before, after):
    weights = after.network.state_dict()
    return {name for name, old in before.network.state_dict().items() if not torch.equal(old, weights[name])}


def fit(model, manifest, precision="32", **options):
    module = SpeechModule(model, lr=1e-2, decode_window="fit", **options)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(accelerator="cpu", max_steps=3, limit_val_batches=0, precision=precision, **quiet)
    trainer.fit(module, plain_data(model, manifest, manifest, batch_duration=4))
    return module


def test_merged_and_unmerged_agree_every_adapter_changes_and_no_frozen_weight_does(model, tiny, manifest):
    fresh = SpeechModule(nemo_like.load(tiny), lora={"rank": 4}).network.state_dict()
    module = fit(model, manifest, lora={"rank": 4})
    assert_close(logits_of(model.network), logits_of(module.network))
    for name, tensor in module.network.state_dict().items():
        assert torch.equal(tensor, fresh[name]) == ("lora_" not in name), name
    adapted = {name.replace("lora_up", "weight") for name in fresh if name.endswith("lora_up")}
    assert changed(nemo_like.load(tiny), model) == adapted and len(adapted) == 2 * 6 + 2 * 10


def test_recomputing_and_half_precision_weights_change_nothing(tiny, manifest, monkeypatch):
    models = [nemo_like.load(tiny) for _ in range(2)]
    module = fit(models[0], manifest, "bf16-mixed", lora={"rank": 4}, activation_checkpointing=True)
    assert module.network.decoder.layers[0].feed_forward.up.weight.dtype == torch.bfloat16
    monkeypatch.setattr("nemo_like.training.lora._HALF_TYPES", {})
    fit(models[1], manifest, "bf16-mixed", lora={"rank": 4})
    assert same_weights(*models) and changed(nemo_like.load(tiny), models[0])


def test_a_run_keeps_only_adapters_in_its_checkpoints_and_resumes_exactly(train, tiny, tmp_path, at_step):
    settings = [*LORA, "checkpoint.every_n_steps=2", "model.lora.dropout=0.1", "model.lora.layers=[query,up]"]
    report = train(*settings, out="unbroken")
    at_step(6, crash)
    with pytest.raises(ZeroDivisionError):
        train(*settings)
    train(*settings)
    assert_same_run(tmp_path)
    run = tmp_path / "run"
    stored = torch.load(run / "checkpoints/last.ckpt")["state_dict"]
    assert all("lora_" in name for name in stored)
    assert sum(tensor.numel() for tensor in stored.values()) == report["num_trained_parameters"]
    assert not list(run.glob("checkpoints/best/*/model.safetensors"))
    model = nemo_like.load(run)
    assert {name.split(".")[-2] for name in changed(nemo_like.load(tiny), model)} == {"query", "up"}
    assert same_weights(model, nemo_like.load(run / "adapter")) and same_weights(model, last(run))
    assert nemo_like.load(run / "adapter").window == "fit"


def test_a_resumed_run_keeps_its_rate_when_the_default_changes(train, tmp_path, at_step, monkeypatch):
    settings = [*LORA, "optim.lr=null", "checkpoint.every_n_steps=2", "trainer.max_steps=4"]
    train(*settings, out="unbroken")
    at_step(3, crash)
    with pytest.raises(ZeroDivisionError):
        train(*settings)
    monkeypatch.setattr("nemo_like.training.optim._LORA_LR", 0.1)
    train(*settings)
    assert_same_run(tmp_path)


def test_unmerged_adapters_decode_as_merged_ones_and_switched_off_as_the_starting_model(
    model, tiny, manifest
):
    lora, cpu = fit(model, manifest, lora={"rank": 4}).lora, torch.device("cpu")
    adapted = lora.adapted(model, lora.latest, cpu)
    assert_close(logits_of(adapted.network), logits_of(model.network))
    assert torch.equal(logits_of(lora.switched_off(cpu).network), logits_of(nemo_like.load(tiny).network))
    assert lora.switched_off(cpu).window == "full" != model.window
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(*(logits_of(prepare(one, "bf16").network) for one in (adapted, model)))


def test_the_average_of_adapters_is_the_mean_of_their_models(train, tmp_path):
    train(*LORA, "checkpoint.average=true", "trainer.max_steps=2", "trainer.val_check_interval=1")
    names = ("average", "checkpoints/best/step-1", "checkpoints/best/step-2")
    average, first, second = (nemo_like.load(tmp_path / "run" / name).network.state_dict() for name in names)
    for name, tensor in average.items():
        assert_close(tensor, (first[name] + second[name]) / 2, 1e-6)


def test_peft_loads_our_adapter_also_after_a_blend(train, tiny, tmp_path):
    train(*LORA, "model.blend=0.6")
    ours, base = nemo_like.load(tmp_path / "run"), transformers.WhisperForConditionalGeneration
    theirs = peft.PeftModel.from_pretrained(base.from_pretrained(tiny), tmp_path / "run/adapter").eval()
    with torch.no_grad():
        logits = theirs(input_features=features_of(ours), decoder_input_ids=TOKENS).logits
    assert_close(logits_of(ours.network), logits)
    assert (logits - logits_of(last(tmp_path / "run").network)).abs().max() > 0.01


def peft_adapter(tiny, folder, **settings):
    config = peft.LoraConfig(
        **{"r": 4, "target_modules": ["q_proj", "fc2"], "init_lora_weights": False} | settings
    )
    theirs = peft.get_peft_model(transformers.WhisperForConditionalGeneration.from_pretrained(tiny), config)
    theirs.save_pretrained(folder)
    return theirs.eval()


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True, "target_modules": ["v_proj", "k_proj"]},
        {"rank_pattern": {"fc2": 2}, "alpha_pattern": {"layers.0.fc2": 3}},
    ],
)
def test_we_load_pefts_adapter(tiny, tmp_path, settings):
    theirs, ours = peft_adapter(tiny, tmp_path, **settings), nemo_like.load(tmp_path)
    with torch.no_grad():
        logits = theirs(input_features=features_of(ours), decoder_input_ids=TOKENS).logits
    assert_close(logits_of(ours.network), logits)


@pytest.mark.parametrize(
    "settings, reason",
    [({"use_dora": True}, "use_dora"), ({"modules_to_save": ["conv1"]}, "changes .*conv1")],
)
def test_an_adapter_that_we_would_misread_is_refused(tiny, tmp_path, settings, reason):
    peft_adapter(tiny, tmp_path, **settings)
    with pytest.raises(InputError, match=f"{reason}.*merge_and_unload"):
        nemo_like.load(tmp_path)


@pytest.mark.parametrize("alpha", [float("nan"), "8", None])
def test_a_scale_that_is_no_number_is_refused(tiny, tmp_path, alpha):
    peft_adapter(tiny, tmp_path)
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": alpha}))
    with pytest.raises(InputError, match="its lora_alpha is"):
        nemo_like.load(tmp_path)


def test_an_adapter_is_refused_by_another_base_and_follows_its_own_when_that_moves(train, tiny, tmp_path):
    base = shutil.copytree(tiny, tmp_path / "base")
    train(*LORA, "trainer.max_steps=2", f"model.pretrained={base}")
    run, moved = tmp_path / "run", base.rename(tmp_path / "moved")
    for stored in (run / "adapter", run / "checkpoints/last.ckpt"):
        with pytest.raises(InputError, match="only an adapter, and its base model did not load"):
            nemo_like.load(stored)
        assert same_weights(nemo_like.load(moved, adapter=stored), nemo_like.load(run))
        with pytest.raises(InputError, match=r"another base model.*weights differ"):
            nemo_like.load(run, adapter=stored)
    assert train(*LORA, "trainer.max_steps=3", f"model.pretrained={moved}")["steps"] == 3
    assert same_weights(nemo_like.load(run / "adapter"), nemo_like.load(run))

    make_whisper(tmp_path / "wider", d_model=48)
    peft_adapter(tiny, tmp_path / "theirs")
    with pytest.raises(InputError, match=r"another base model.*of that size"):
        nemo_like.load(tmp_path / "wider", adapter=tmp_path / "theirs")
    config = tmp_path / "theirs/adapter_config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": str(config.parent)})
    )
    with pytest.raises(InputError, match="adapter of itself"):
        nemo_like.load(config.parent)


@pytest.mark.parametrize("family", ["whisper", "canary"])
def test_only_the_new_tokens_of_an_added_language_are_trained(train, tiny, canary_run, tmp_path, family):
    base = tiny if family == "whisper" else canary_run[0]
    rows = [row | {"lang": "tw"} for row in make_rows(tmp_path, 12, ["ɛyɛ", "daabi", "kɔ so"])]
    data = f"data.train={write_rows(tmp_path / 'twi.jsonl', rows)}"
    train(
        *LORA,
        "recipe=[new_language,lora,plain]",
        f"model.pretrained={base}",
        "model.add_languages=[tw]",
        data,
    )
    before, after = nemo_like.load(base), nemo_like.load(tmp_path / "run")
    old, new = (model.network.decoder.embedding.detach() for model in (before, after))
    token = after.tokenizer.token_id("<|tw|>")
    old_ids, new_ids = (model.tokenizer.encode("Yes, go on.", "en") for model in (before, after))
    assert torch.equal(old[:token], new[:token]) and torch.equal(old[old_ids], new[new_ids])
    languages = [before.tokenizer.token_id(f"<|{code}|>") for code in before.prompt.languages]
    assert (new[token] - old[languages].mean(dim=0)).abs().max() > 1e-3
    for stored in (nemo_like.load(tmp_path / "run/adapter"), last(tmp_path / "run")):
        assert same_weights(stored, after) and "tw" in stored.prompt.languages
    statistics = [name for name in before.network.state_dict() if "running_" in name]
    assert bool(statistics) == (family == "canary")
    assert all(torch.equal(*(m.network.state_dict()[name] for m in (before, after))) for name in statistics)


def test_freezing_lasts_only_for_its_training(model, tiny, manifest):
    fit(model, manifest, freeze=["encoder"])
    assert {name.split(".")[0] for name in changed(nemo_like.load(tiny), model)} == {"decoder"}
    assert all(parameter.requires_grad for parameter in model.network.parameters())


def test_a_frozen_encoder_keeps_its_weights_and_its_statistics(train, canary_run, tmp_path):
    frozen = "model.freeze=[encoder,decoder.*.cross_attention]"
    train(
        f"model.pretrained={canary_run[0]}", frozen, "trainer.val_check_interval=3", "data.probe_memory=true"
    )
    names = changed(nemo_like.load(canary_run[0]), last(tmp_path / "run"))
    assert "decoder.embedding" in names and "decoder.layers.0.cross_attention_norm.weight" in names
    assert not [name for name in names if name.startswith("encoder") or ".cross_attention." in name]


@pytest.mark.parametrize(
    "settings, message",
    [
        (["model.freeze=encodr"], "model.freeze has encodr, which matches nothing. Did you mean encoder"),
        (["model.freeze=[encoder,decoder]"], "leaves nothing to train"),
        (
            ["recipe=lora", "model.lora.layers=[q_proj]"],
            "model.lora.layers has q_proj, which matches nothing",
        ),
        (["recipe=lora", "model.freeze=layers"], "leave no layer to adapt"),
        (["recipe=lora", "model.lora.rank=64"], "Give 32 or less"),
        (["recipe=lora", "model=canary_tiny", "model.pretrained=null"], "needs a trained model"),
    ],
)
def test_a_choice_of_parts_that_cannot_work_is_refused_before_training(train, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        train(*settings)
    assert not (tmp_path / "run").exists()
