"""`SpeechModule` under a Trainer of one's own."""

import lightning
import pytest
import torch
import yaml
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger

import nemo_like
from nemo_like import InputError, SpeechModule
from tests.helpers import (
    RATE,
    ROOT,
    assert_close,
    held_out_manifest,
    make_whisper,
    plain_data,
    same_weights,
    sound,
    write_rows,
    write_wav,
)
from tests.training.fitting import NO_AUGMENTATION, batches, make_trainer


class Gradients(lightning.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        self.values = {
            name: p.grad.clone() for name, p in module.network.named_parameters() if p.grad is not None
        }


def test_the_loss_and_gradient_are_per_token_over_the_whole_step(tmp_path, manifest):
    theirs = make_whisper(tmp_path / "model")
    model = nemo_like.load(tmp_path / "model")
    [whole] = batches(model, manifest, range(5))
    inputs, targets = whole.get_decoder_inputs_outputs()
    labels = torch.full_like(targets, -100)
    for row, end in enumerate(whole.prompted_transcript_lens):
        labels[row, 3 : end - 1] = targets[row, 3 : end - 1]
    features, _ = model.network.encoder.extract(whole.audio, whole.audio_lens, "full")
    expected = theirs(features, decoder_input_ids=inputs, labels=labels).loss
    expected.backward()

    gradients = Gradients()
    trainer = make_trainer(max_steps=1, accumulate_grad_batches=3, callbacks=[gradients])
    module = SpeechModule(model, window="full", spec_augment=NO_AUGMENTATION)
    trainer.fit(module, batches(model, manifest, [0], [], [1, 2, 3, 4]))
    assert float(trainer.callback_metrics["train_loss"]) == pytest.approx(expected.item(), rel=1e-4)
    assert_close(gradients.values["encoder.conv1.weight"], theirs.model.encoder.conv1.weight.grad, 1e-3)
    assert_close(
        gradients.values["decoder.positions"], theirs.model.decoder.embed_positions.weight.grad, 1e-3
    )


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_gradients_are_clipped(model, manifest, precision):
    gradients = Gradients()
    trainer = make_trainer(max_steps=1, precision=precision, gradient_clip_val=0.01, callbacks=[gradients])
    trainer.fit(SpeechModule(model), plain_data(model, manifest))
    assert float(torch.cat([g.flatten() for g in gradients.values.values()]).norm()) == pytest.approx(
        0.01, rel=0.01
    )


def test_no_dropout_is_left_in_a_canary_that_is_told_to_have_none(manifest):
    def loss_with(seed):
        model = nemo_like.load(ROOT / "tests/stored/3/base", device="cpu")
        module = SpeechModule(model, dropout=0.0, spec_augment=NO_AUGMENTATION)
        torch.manual_seed(seed)
        make_trainer(max_epochs=1).fit(module, batches(model, manifest, [0, 1]))
        return module.last_step.loss

    assert loss_with(0) == loss_with(1)


def test_a_step_with_no_rows_moves_nothing(tiny, manifest):
    plain, interrupted = nemo_like.load(tiny), nemo_like.load(tiny)
    for model, groups in ((plain, [[0]]), (interrupted, [[0], []])):
        module = SpeechModule(model, window="fit", spec_augment=NO_AUGMENTATION)
        make_trainer(max_epochs=1).fit(module, batches(model, manifest, *groups))
    assert same_weights(plain, interrupted) and not same_weights(plain, nemo_like.load(tiny))


@pytest.mark.parametrize("own_loader", [False, True])
def test_only_the_tokens_in_the_training_text_stop_being_suppressed(model, manifest, own_loader):
    slash, hash_sign = (model.tokenizer.encode(sign)[1] for sign in "/#")
    assert slash in model.suppressed_tokens
    data = batches(model, manifest, [3]) if own_loader else plain_data(model, manifest, batch_duration=1)
    make_trainer(max_steps=1).fit(SpeechModule(model), data)
    assert slash not in model.suppressed_tokens and hash_sign in model.suppressed_tokens
    assert model.suppressed_first_tokens == [model.tokenizer.eos_id]


def test_chunked_and_overlong_batches_are_refused(model, tmp_path):
    write_wav(tmp_path / "a.wav", sound(31))
    path = write_rows(tmp_path / "m.jsonl", [{"audio_filepath": "a.wav", "text": "a", "lang": "en"}])
    for chunking, message in ((True, "enable_chunking=False"), (False, "at most 30 s")):
        with pytest.raises(InputError, match=message):
            make_trainer(max_steps=1).fit(
                SpeechModule(model), batches(model, path, [0], enable_chunking=chunking)
            )


def test_a_plain_trainer_learns_validates_and_writes_a_checkpoint_that_is_a_model(model, manifest, tmp_path):
    trainer = make_trainer(max_epochs=40, limit_val_batches=1.0, check_val_every_n_epoch=40)
    trainer.fit(
        SpeechModule(model, lr=5e-3, window="fit"), plain_data(model, manifest, manifest, batch_duration=8)
    )
    assert trainer.callback_metrics["val_wer"] == 0 and model.window == "fit"
    trainer.save_checkpoint(tmp_path / "plain.ckpt")
    assert (
        nemo_like.load(tmp_path / "plain.ckpt").transcribe(sound(0.5, 3), RATE, language="en").text == "1/2"
    )


def test_workers_do_not_change_the_result(tiny, manifest):
    models = [nemo_like.load(tiny), nemo_like.load(tiny)]
    for model, workers in zip(models, (0, 2), strict=True):
        data = plain_data(model, manifest, batch_duration=4, num_workers=workers)
        make_trainer(max_epochs=2).fit(SpeechModule(model), data)
    assert same_weights(*models)


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_a_module_tests_predicts_and_loads_from_its_checkpoint(model, manifest, tmp_path, lora):
    test, logger = held_out_manifest(tmp_path, 4), CSVLogger(tmp_path)
    data, trainer = plain_data(model, manifest, test=test), make_trainer(max_steps=2, logger=logger)
    trainer.fit(module := SpeechModule(model, lr=3e-3, window="fit", lora=lora), data)
    trainer.save_checkpoint(tmp_path / "own.ckpt")
    assert yaml.safe_load((tmp_path / "lightning_logs/version_0/hparams.yaml").read_text())["lr"] == 3e-3
    loaded = SpeechModule.load_from_checkpoint(tmp_path / "own.ckpt")
    assert loaded.lr == 3e-3 and same_weights(loaded.model, model)
    [scores] = trainer.test(module, data, verbose=False)
    assert scores["test_wer"] == pytest.approx(nemo_like.evaluate(model, test, precision="fp32")["wer"])
    texts = [one["pred_text"] for batch in make_trainer().predict(loaded, data) for one in batch]
    assert texts == [row["pred_text"] for row in nemo_like.transcribe(model, test, precision="fp32")]


def test_dropout_is_set_only_while_the_module_trains(model, manifest):
    def rates():
        return {layer.p for layer in model.network.modules() if isinstance(layer, torch.nn.Dropout)}

    seen, before = [], rates()
    noting = LambdaCallback(on_train_batch_end=lambda *_: seen.append(rates()))
    make_trainer(max_steps=1, callbacks=[noting]).fit(
        SpeechModule(model, dropout=0.25), batches(model, manifest, [0])
    )
    assert seen == [{0.25}] and rates() == before
