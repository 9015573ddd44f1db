"""Tiny checkpoints that NeMo 3.0.0 trained and saved, beside what it computes with them."""

import json
import tarfile

import pytest
import soundfile
import torch
import yaml
from safetensors.torch import load_file

import nemo_like
from nemo_like.data.dataset import collate
from nemo_like.data.sources import read_rows
from nemo_like.decoding.search import search
from nemo_like.formats.canary_hf import nemo_name
from tests.helpers import assert_close, same_weights


@pytest.fixture(params=["flash", "v1", "v2"])
def folder(request, test_data):
    return test_data / "canary" / request.param


@pytest.fixture
def reference(folder):
    return json.loads((folder / "reference.json").read_text())


@pytest.fixture
def model(folder):
    return nemo_like.load(folder / "model.nemo", device="cpu")


def make_batch(model, manifest, indices=None):
    cuts = [row.cut for row in read_rows(manifest, with_text=True)]
    chosen = cuts if indices is None else [cuts[index] for index in indices]
    return nemo_like.PromptedAudioToTextLhotseDataset(model.tokenizer, model.prompt)[chosen]


def mean_loss(model, batch, **options):
    module = nemo_like.SpeechModule(model, **options).eval()
    loss, count = module.objective.validation_loss(model, batch, "fit")
    return loss / count


@pytest.mark.parametrize("indices", [[0], [1], [2], [3], [0, 1, 2, 3]], ids=str)
@torch.no_grad()
def test_tensors_and_losses_alone_and_batched(model, folder, reference, indices):
    batch = make_batch(model, folder / "manifest.jsonl", indices)
    expected, network = load_file(folder / "reference.safetensors"), model.network
    features, frame_lens = network.encoder.extract(batch.audio, batch.audio_lens, "fit")
    memory, lengths = network.encoder(features, frame_lens)
    hidden = network.decoder(
        batch.get_decoder_inputs_outputs()[0], network.decoder.cross_cache(memory, lengths)
    )
    log_probs = network.decoder.logits(hidden).log_softmax(-1)
    for row, index in enumerate(indices):
        found = {
            "features": features[row].T[: frame_lens[row]],
            "memory": memory[row, : lengths[row]],
            "log_probs": log_probs[row, : batch.prompted_transcript_lens[row] - 1],
        }
        for name, tensor in found.items():
            torch.testing.assert_close(tensor, expected[f"clip{index}.{name}"], atol=1e-4, rtol=1e-5)
    losses = reference["batch"] if len(indices) > 1 else reference["clips"][indices[0]]
    assert mean_loss(model, batch) == pytest.approx(losses["loss_answer_only"], abs=1e-6)
    assert mean_loss(model, batch, loss_on_prompt=True) == pytest.approx(losses["loss"], abs=1e-5)


def test_gradients_with_batch_norm_in_training(model, folder, reference):
    batch = make_batch(model, folder / "manifest.jsonl")
    for layer in model.network.encoder.layers:
        layer.convolution.batch_norm.train()
    cross = model.network.encode(batch.audio, batch.audio_lens, "fit")
    is_target = batch.prompted_transcript != model.tokenizer.pad_id
    loss = model.network.summed_loss(cross, batch.prompted_transcript, is_target) / is_target[:, 1:].sum()
    loss.backward()
    expected = reference["batch"]["train_mode"]
    assert loss.item() == pytest.approx(expected["loss"], abs=1e-5)
    norms = {nemo_name(name): parameter.grad.norm() for name, parameter in model.network.named_parameters()}
    assert norms.keys() == expected["grad_norms"].keys()
    assert_close(
        torch.stack(list(norms.values())), torch.tensor([expected["grad_norms"][n] for n in norms]), 1e-3
    )


@pytest.mark.parametrize(
    ("manifest", "key"), [("manifest.jsonl", "clips"), ("extra_manifest.jsonl", "extra_cases")]
)
def test_ids_and_text_of_every_kind_of_prompt(model, folder, reference, manifest, key):
    batch = make_batch(model, folder / manifest)
    for name, field in (
        ("prompt", "prompt_ids"),
        ("transcript", "answer_ids"),
        ("prompted_transcript", "input_ids"),
    ):
        rows = zip(getattr(batch, name), getattr(batch, f"{name}_lens"), strict=True)
        assert [ids[:length].tolist() for ids, length in rows] == [case[field] for case in reference[key]]
    for beam, field in ((1, "greedy_ids"), (4, "beam4_ids")):
        expected = [model.tokenizer.decode(case[field]) for case in reference[key]]
        for size in (1, 16):
            results = nemo_like.transcribe(model, folder / manifest, beam=beam, batch_size=size)
            assert [result["pred_text"] for result in results] == expected
    assert nemo_like.evaluate(model, folder / manifest)["wer"] == 0


@pytest.mark.parametrize(("beam", "name"), [(1, "greedy"), (4, "beam4")])
@torch.no_grad()
def test_search_on_unseen_cases_alone_and_batched(model, folder, reference, beam, name):
    def decode(cases):
        clips = [
            soundfile.read(folder / c["audio"], dtype="float32")[0][c["start"] : c["stop"]] for c in cases
        ]
        prompts = [case["prompt_ids"] for case in cases]
        found = search(
            model.network.decoder,
            model.network.encode(*collate(clips, 0.0, torch.float32), "fit"),
            prompts,
            eos_id=model.tokenizer.eos_id,
            pad_id=model.tokenizer.pad_id,
            beam=beam,
            per_token=model.search.per_token,
            max_new_tokens=[
                model.max_new_tokens(len(c), len(p), beam) for c, p in zip(clips, prompts, strict=True)
            ],
        )
        return [hypothesis.tokens for hypothesis in found]

    cases = reference["unseen_cases"]
    assert decode(cases) == [decode([case])[0] for case in cases] == [case[f"{name}_ids"] for case in cases]
    for case in cases:
        assert model.tokenizer.decode(case[f"{name}_ids"], keep_special=True) == case[f"{name}_text"].strip()


def contents(path):
    with tarfile.open(path) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive if member.isfile()}


def test_saving_and_exporting_keep_the_model_and_the_members_that_we_do_not_use(model, folder, tmp_path):
    model.save(tmp_path / "saved")
    written = nemo_like.export(tmp_path / "saved", tmp_path / "out.nemo", to="nemo")
    again = nemo_like.load(written)
    assert same_weights(again, model) and again.tokenizer.files() == model.tokenizer.files()
    assert (again.network.encoder.settings, again.search) == (model.network.encoder.settings, model.search)
    before, after = contents(folder / "model.nemo"), contents(written)
    assert len(model.attachments) == (5 if folder.name == "v2" else 0)
    assert all(before[f"./{name}"] == after[f"./{name}"] for name in model.attachments)


def test_a_language_is_added_and_the_old_ones_still_work(model, folder, tmp_path):
    rows = [{"audio_filepath": str(folder / "clip0.wav"), "text": "Ɛyɛ anigye, ɔdɔ.", "lang": "tw"}] * 2
    (tmp_path / "tw.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {"model.pretrained": folder / "model.nemo", "data.train": tmp_path / "tw.jsonl", "optim.lr": 0}
    nemo_like.train(settings, "model.add_languages=[tw]", "trainer.max_steps=1", out=tmp_path / "run")
    grown = nemo_like.load(
        nemo_like.export(tmp_path / "run/checkpoints/last.ckpt", tmp_path / "out", to="nemo")
    )
    assert grown.attachments.keys() == model.attachments.keys() and "tw" in grown.prompt.languages
    assert grown.tokenizer.decode(grown.tokenizer.encode(rows[0]["text"], "tw")) == rows[0]["text"]
    for name, part in model.tokenizer.parts.items():
        old, new = (
            slice(t.offsets[name], t.offsets[name] + len(part.pieces))
            for t in (model.tokenizer, grown.tokenizer)
        )
        assert grown.tokenizer.pieces[new] == model.tokenizer.pieces[old]
        assert torch.equal(grown.network.decoder.embedding[new], model.network.decoder.embedding[old])


@pytest.mark.parametrize("name", ["flash", "v1", "v2"])
def test_an_export_names_the_tokenizer_class_that_nemo_wrote(name, test_data, tmp_path):
    def tokenizer_class(archive):
        with tarfile.open(archive) as tar:
            [member] = [one for one in tar if one.name.removeprefix("./") == "model_config.yaml"]
            custom = yaml.safe_load(tar.extractfile(member))["tokenizer"]["custom_tokenizer"]
        return custom["_target_"].rpartition(".")[2]

    original = test_data / "canary" / name / "model.nemo"
    exported = nemo_like.export(original, tmp_path / "out.nemo", to="nemo", check=False)
    assert tokenizer_class(exported) == tokenizer_class(original)
