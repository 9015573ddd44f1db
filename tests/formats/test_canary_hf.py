import json

import pytest
import soundfile
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import nemo_like
from nemo_like.data.dataset import collate
from nemo_like.formats.canary_hf import tokenizer_from_json, tokenizer_to_json
from tests.helpers import RATE, assert_close, read_jsonl, sound

ENCODER = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 40,
    "subsampling_conv_channels": 8,
    "num_mel_bins": 80,
}
DECODER = {
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "intermediate_size": 24,
}
VARIANTS = [
    {},
    {"scale_input": False, "subsampling_factor": 4, "conv_kernel_size": 5, "num_mel_bins": 128},
    {"attention_bias": False, "convolution_bias": False},
]


def make_theirs(kind, encoder, vocab_size):
    torch.manual_seed(0)
    if kind == "canary":
        decoder = DECODER | {"hidden_size": 32, "head_dim": 8, "vocab_size": vocab_size}
        config = transformers.CanaryConfig(
            encoder_config=encoder, decoder_config=decoder, vocab_size=vocab_size
        )
    else:
        config = transformers.CohereAsrConfig(
            encoder_config=encoder, hidden_size=48, vocab_size=vocab_size, **DECODER
        )
    theirs = transformers.AutoModelForSpeechSeq2Seq.from_config(config).eval()
    for name, tensor in theirs.state_dict().items():
        if tensor.is_floating_point():
            tensor.add_(
                0.5 * torch.rand_like(tensor) if "running_var" in name else 0.15 * torch.randn_like(tensor)
            )
    return theirs


@torch.no_grad()
def assert_same_logits(ours, theirs, extractor):
    clips = [sound(1.3), sound(0.71, seed=1)]
    inputs = extractor(clips, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True)
    tokens = torch.randint(40, (2, 9), generator=torch.Generator().manual_seed(0))
    expected = theirs(
        inputs.input_features, attention_mask=inputs.attention_mask, decoder_input_ids=tokens
    ).logits
    cross = ours.network.encode(*collate(clips, 0.0, torch.float32), "fit")
    assert_close(ours.network.decoder.logits(ours.network.decoder(tokens, cross)), expected)


@pytest.mark.parametrize("kind", ["canary", "cohere"])
@pytest.mark.parametrize("variant", VARIANTS, ids=["usual", "sizes", "no biases"])
def test_random_models_agree(canary, tmp_path, kind, variant):
    encoder = ENCODER | variant
    theirs = make_theirs(kind, encoder, len(canary.tokenizer.pieces))
    extractor_type = (
        transformers.ParakeetFeatureExtractor if kind == "canary" else transformers.CohereAsrFeatureExtractor
    )
    extractor = extractor_type(feature_size=encoder["num_mel_bins"])
    theirs.save_pretrained(tmp_path / "in")
    extractor.save_pretrained(tmp_path / "in")
    tokenizer_to_json(canary.tokenizer).save(str(tmp_path / "in/tokenizer.json"))
    ours = nemo_like.load(tmp_path / "in")
    assert_same_logits(ours, theirs, extractor)
    ours.save(tmp_path / "saved")
    assert_same_logits(nemo_like.load(tmp_path / "saved"), theirs, extractor)
    assert ours.transcribe(sound(1), RATE, language="de").language == "de"
    if kind == "canary":
        out = nemo_like.export(ours, tmp_path / "out", to="transformers", check=False)
        assert_same_logits(ours, transformers.AutoModelForSpeechSeq2Seq.from_pretrained(out), extractor)
    else:
        with pytest.raises(nemo_like.InputError, match="no projection"):
            nemo_like.export(ours, tmp_path / "out", to="transformers", check=False)
        with pytest.raises(nemo_like.InputError, match="output layer apart"):
            nemo_like.export(ours, tmp_path / "out", to="nemo")


def assert_transformers_gives_our_text(ours, manifest, out):
    theirs, info = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(out, output_loading_info=True)
    processor = transformers.AutoProcessor.from_pretrained(out)
    assert not any(info.values())
    assert_same_logits(ours, theirs, processor.feature_extractor)
    for row, result in list(zip(read_jsonl(manifest), nemo_like.transcribe(ours, manifest), strict=True))[
        ::3
    ]:
        audio, _ = soundfile.read(manifest.parent / row["audio_filepath"], dtype="float32")
        inputs = processor.apply_transcription_request(
            audio, result["language"], row.get("target_lang"), punctuation=row.get("pnc") != "no"
        )
        text = processor.decode(theirs.generate(**inputs)[0], skip_special_tokens=True)
        assert text.strip() == result["pred_text"] == row["text"]
    assert nemo_like.evaluate(out, manifest)["wer"] == 0


def test_a_model_from_scratch_runs_in_transformers(canary, canary_run, tmp_path):
    assert_transformers_gives_our_text(
        canary, canary_run[1], nemo_like.export(canary, tmp_path, to="transformers", check=False)
    )


@pytest.mark.parametrize("name", ["v1", "v2"])
def test_nemos_models_run_in_transformers(test_data, tmp_path, name):
    ours = nemo_like.load(test_data / "canary" / name / "model.nemo")
    out = nemo_like.export(ours, tmp_path, to="transformers", check=False)
    assert_transformers_gives_our_text(ours, test_data / "canary" / name / "manifest.jsonl", out)


@pytest.fixture(scope="module")
def three_tokenizers(canary_run):
    original = nemo_like.load(canary_run[0]).tokenizer
    converted = tokenizer_to_json(original)
    return original, converted, tokenizer_from_json(json.loads(converted.to_str()))


@given(
    st.lists(
        st.sampled_from(["Yes,", "we", "können", "Hälfte?", "weiter", "one", "nein", "then."]), min_size=1
    )
)
def test_tokenizer_json_encodes_as_sentencepiece_does(three_tokenizers, words):
    original, converted, read_back = three_tokenizers
    text = " ".join(words)
    assert converted.encode(text).ids == read_back.encode(text) == original.encode(text)


@pytest.mark.parametrize(
    ("section", "key"),
    [
        ("decoder_config", "num_key_value_heads"),
        ("decoder_config", "sliding_window"),
        ("encoder_config", "attention_window"),
        ("config", "logit_scale"),
    ],
)
def test_a_setting_that_we_do_not_implement_is_refused(canary, tmp_path, section, key):
    path = nemo_like.export(canary, tmp_path, to="transformers", check=False) / "config.json"
    config = json.loads(path.read_text())
    config.get(section, config)[key] = 3
    path.write_text(json.dumps(config))
    with pytest.raises(nemo_like.InputError, match=rf"{section}\.{key} is 3"):
        nemo_like.load(tmp_path)
