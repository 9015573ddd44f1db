import json
import shutil

import pytest
import soundfile
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

import nemo_like
from nemo_like.data.dataset import collate
from tests.helpers import DEMO, RATE, assert_close, make_whisper, read_jsonl, same_weights, sound

V3 = {"num_mel_bins": 128, "languages": ("en", "de", "ja", "hi", "yue")}
LAYOUTS = {
    "multilingual": {},
    "english": {"multilingual": False, "text_vocab": 300},
    "large-v3": V3,
    "turbo": V3 | {"encoder_layers": 3, "decoder_layers": 1},
    "distilled": {"encoder_layers": 4, "decoder_ffn_dim": 24, "decoder_attention_heads": 4},
    "sharded": {"shard": "40KB"},
}


@torch.no_grad()
def assert_same_outputs(ours, theirs, clips):
    extractor = transformers.WhisperFeatureExtractor(feature_size=theirs.config.num_mel_bins)
    features = extractor(clips, sampling_rate=RATE, return_tensors="pt").input_features
    audio, lengths = collate(clips, 0.0, torch.float32)
    assert_close(ours.network.encoder.extract(audio, lengths, "full")[0], features)
    prompt = ours.prompt.encode(ours.prompt.resolve({"source_lang": "en"}))
    tokens = torch.tensor([prompt + ours.tokenizer.encode("how strange it seemed")] * len(clips))
    decoder = ours.network.decoder
    logits = decoder.logits(decoder(tokens, ours.network.encode(audio, lengths, "full")))
    assert_close(logits, theirs(features, decoder_input_ids=tokens).logits)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_loads_and_exports(tmp_path, layout):
    theirs = make_whisper(tmp_path / "in", **LAYOUTS[layout])
    ours = nemo_like.load(tmp_path / "in")
    assert_same_outputs(ours, theirs, [sound(1.3), sound(30, seed=1)])
    assert len(ours.prompt.encode(ours.prompt.resolve({"source_lang": "en"}))) == (
        2 if layout == "english" else 4
    )
    assert ("yue" in ours.prompt.languages) == (layout in ("large-v3", "turbo"))
    assert (len(list((tmp_path / "in").glob("*.safetensors"))) > 1) == (layout == "sharded")

    out = nemo_like.export(ours, tmp_path / "out", to="transformers", check=False)
    exported, info = transformers.WhisperForConditionalGeneration.from_pretrained(
        out, output_loading_info=True
    )
    assert not any(info.values())
    assert_same_outputs(ours, exported, [sound(2)])
    assert exported.generation_config.alignment_heads == [[1, 0]]
    again = nemo_like.load(out)
    assert same_weights(again, ours) and again.prompt.settings() == ours.prompt.settings()
    assert again.suppressed_tokens == ours.suppressed_tokens != []


def test_an_old_english_model_is_known_by_its_vocabulary(tmp_path):
    make_whisper(tmp_path, text_vocab=51_864 - 16)
    (tmp_path / "generation_config.json").unlink()
    model = nemo_like.load(tmp_path)
    assert model.prompt.languages == ("en",) and model.transcribe(sound(1), RATE).language == "en"
    with pytest.raises(nemo_like.InputError, match="Use one of: en"):
        model.transcribe(sound(1), RATE, language="de")


def test_an_old_folder_with_a_pickle_half_precision_and_vocab_files(tmp_path):
    theirs = make_whisper(tmp_path).half()
    expected = nemo_like.load(tmp_path).tokenizer
    torch.save(theirs.state_dict(), tmp_path / "pytorch_model.bin")
    tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).model.save(str(tmp_path))
    (tmp_path / "added_tokens.json").write_text(json.dumps(expected.special_ids))
    for name in ("model.safetensors", "tokenizer.json"):
        (tmp_path / name).unlink()
    ours = nemo_like.load(tmp_path)
    assert_same_outputs(ours, theirs.float(), [sound(1)])
    assert ours.tokenizer.special_ids == expected.special_ids
    assert ours.tokenizer.encode("héllo") == expected.encode("héllo")


def edit_config(**changes):
    def edit(folder):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | changes))

    return edit


def untie(folder):
    weights = load_file(folder / "model.safetensors")
    weights["proj_out.weight"] = weights["model.decoder.embed_tokens.weight"] + 1
    save_file(weights, folder / "untied")
    (folder / "untied").replace(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit_config(model_type="wav2vec2"), "model_type is 'wav2vec2'"),
        (edit_config(activation_function="relu"), "activation_function is 'relu'"),
        (edit_config(decoder_layers=3), "weights do not fit the config"),
        (untie, "output layer differs"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "has no tokenizer"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no weights"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut off"), "safetensors is damaged"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json is damaged"),
    ],
)
def test_a_bad_folder_is_named_with_its_fault(tiny, tmp_path, damage, message):
    folder = shutil.copytree(tiny, tmp_path / "model")
    damage(folder)
    with pytest.raises(nemo_like.InputError, match=message) as caught:
        nemo_like.load(folder)
    assert str(folder) in str(caught.value)


def test_the_exported_stock_model_runs_in_a_pipeline(whisper_tiny, tmp_path):
    out = nemo_like.export(whisper_tiny, tmp_path / "out", to="transformers", check=False)
    audio, _ = soundfile.read(DEMO / read_jsonl(DEMO / "test.jsonl")[4]["audio_filepath"], dtype="float32")
    pipeline = transformers.pipeline("automatic-speech-recognition", model=str(out), device="cpu")
    assert pipeline(audio, generate_kwargs={"num_beams": 1})["text"].strip() == (
        whisper_tiny.transcribe(audio, RATE, precision="fp32").text
    )
    assert pipeline(audio, return_timestamps=True)["chunks"][0]["timestamp"][0] == 0.0
    assert pipeline.tokenizer.normalize("The colour") == "the color"
    special = json.loads((out / "special_tokens_map.json").read_text())
    assert special["eos_token"] == "<|endoftext|>" and "<|de|>" in special["additional_special_tokens"]
    # As a converter reads it: from vocab.json, merges.txt and added_tokens.json.
    (out / "tokenizer.json").unlink()
    tokenizer = nemo_like.load(out).tokenizer
    assert tokenizer.special_ids == whisper_tiny.tokenizer.special_ids
    assert tokenizer.encode("Füße 140/80") == whisper_tiny.tokenizer.encode("Füße 140/80")


@pytest.mark.parametrize(("name", "count"), [("openai/whisper-tiny", 8), ("openai/whisper-base", 2)])
def test_released_weights_give_the_same_logits_and_text_on_real_speech(test_data, name, count):
    """A few clips. benchmarks/parity.py compares them all."""
    folder = test_data / "speech/librispeech"
    rows = read_jsonl(folder / "dev.jsonl")[::16][:count]
    clips = [soundfile.read(folder / row["audio_filepath"], dtype="float32")[0] for row in rows]
    ours = nemo_like.load(name, device="cpu")
    theirs = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    assert_same_outputs(ours, theirs, clips[:1])
    processor = transformers.WhisperProcessor.from_pretrained(name)
    features = processor(clips, sampling_rate=RATE, return_tensors="pt").input_features
    expected = processor.batch_decode(theirs.generate(features, language="en"), skip_special_tokens=True)
    found = ours.transcribe(clips, RATE, language="en", precision="fp32")
    assert [transcript.text for transcript in found] == [text.strip() for text in expected]
    assert ours.transcribe(clips[:2], RATE, language="en", precision="fp32", batch_size=1) == found[:2]
