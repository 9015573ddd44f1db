"""A family of one's own, which is all in this file."""

import json
from typing import ClassVar

import pytest
import torch
from safetensors.torch import load_file, save_file

import nemo_like
from nemo_like import InputError
from nemo_like.formats import families
from nemo_like.formats.weights import build_network
from nemo_like.model import Model
from nemo_like.nn.decoder import Decoder, DecoderConfig
from nemo_like.nn.fastconformer import FastConformer
from nemo_like.nn.network import EncoderDecoder
from nemo_like.registry import Family
from nemo_like.text.tokenizer import Tokenizer
from tests.helpers import RATE, same_weights, sound

FRAME, PIECES = 400, [*"abcdef", "<|en|>", "<|endoftext|>"]
SIZES = {"width": 8, "num_heads": 1, "num_layers": 1, "inner_width": 8, "max_positions": 12}


class FrameEncoder(nemo_like.Encoder):
    def __init__(self, output_width):
        super().__init__(output_width=output_width)
        self.out = torch.nn.Linear(FRAME, output_width)

    def extract(self, audio, audio_lens, window):
        return audio.unfold(1, FRAME, FRAME).transpose(1, 2), audio_lens // FRAME

    def forward(self, features, frame_lens):
        return self.out(features.transpose(1, 2)), frame_lens


class Letters(Tokenizer):
    eos_id = pad_id = PIECES.index("<|endoftext|>")

    @classmethod
    def from_files(cls, files):
        return cls()

    def files(self):
        return {}

    def token_id(self, token):
        return PIECES.index(token)

    def bytes_of(self, token, *, keep_special=False):
        return PIECES[token].encode() if len(PIECES[token]) == 1 else b""

    def decode(self, ids):
        return b"".join(map(self.bytes_of, ids)).decode()


class LanguagePrompt(nemo_like.PromptFormat):
    def encode(self, slots):
        return [self.tokenizer.token_id(f"<|{slots['target_lang']}|>")]


class Toy(Family):
    encoders: ClassVar = {"frames": FrameEncoder}
    tokenizers: ClassVar = {"letters": Letters}
    prompts: ClassVar = {"language": LanguagePrompt}
    model_types = ("toy",)

    def load_folder(self, folder, config, spares):
        decoder = DecoderConfig(vocab_size=len(PIECES), **config["sizes"])
        weights = load_file(folder / "toy.safetensors")
        network = build_network(FrameEncoder, {"output_width": decoder.width}, decoder, weights)
        prompt = LanguagePrompt(Letters(), languages=["en"])
        return Model(network, prompt.tokenizer, prompt, window="fit", suppressed_tokens=[6, 7])


@pytest.fixture
def toy_folder(tmp_path):
    torch.manual_seed(0)
    decoder = Decoder(DecoderConfig(vocab_size=len(PIECES), **SIZES))
    decoder.initialize()
    (folder := tmp_path / "toy").mkdir()
    save_file(EncoderDecoder(FrameEncoder(SIZES["width"]), decoder).state_dict(), folder / "toy.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "toy", "sizes": SIZES}))
    return folder


@pytest.fixture(autouse=True)
def forget_what_was_registered():
    registries = (families.ENCODERS, families.TOKENIZERS, families.PROMPTS, families.FAMILIES)
    before = [set(registry) for registry in registries]
    yield
    for registry, names in zip(registries, before, strict=True):
        for name in registry.keys() - names:
            del registry[name]


def test_a_registered_family_loads_transcribes_and_saves(toy_folder, tmp_path):
    with pytest.raises(InputError, match=r"model_type is 'toy'.*whisper, canary, cohere_asr"):
        nemo_like.load(toy_folder)
    families.register_family(Toy)
    model = nemo_like.load(toy_folder, device="cpu")
    text = model.transcribe(sound(1), RATE, vad=False, precision="fp32").text
    assert text and set(text) <= set("abcdef")

    model.save(tmp_path / "saved")
    description = json.loads((tmp_path / "saved/nemo_like.json").read_text())
    names = [description[part]["name"] for part in ("encoder", "tokenizer", "prompt")]
    assert names == ["frames", "letters", "language"]
    assert same_weights(nemo_like.load(tmp_path / "saved"), model)


@pytest.mark.parametrize("to", ["transformers", "nemo", "ctranslate2"])
def test_no_runtime_takes_a_family_that_it_lacks(toy_folder, tmp_path, to):
    families.register_family(Toy)
    with pytest.raises(InputError, match=r"cannot hold this model.*FrameEncoder"):
        nemo_like.export(toy_folder, tmp_path / "out", to=to)
    assert not (tmp_path / "out").exists()


def test_a_family_cannot_take_another_ones_name():
    class Impostor(Family):
        model_types = ("whisper",)

    with pytest.raises(InputError, match="whisper is taken by Whisper"):
        families.register_family(Impostor)


def test_a_subclass_of_an_encoder_is_of_its_family():
    class Wider(FastConformer):
        pass

    assert isinstance(families.family_of(Wider), families.FAMILIES["canary"])
    assert type(families.family_of(FrameEncoder)) is Family
