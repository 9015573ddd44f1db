"""An encoder and a prompt format of your own. Importing this file registers them.

    export NEMO_LIKE_PLUGINS=examples/own_parts.py
    nemo-like train model=scratch model.encoder.name=gru model.encoder.width=128 model.prompt=domain \
        data.train=train.jsonl out=run
    nemo-like transcribe run call.wav --slot domain=phone
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

import nemo_like

FFT_SIZE, HOP = 512, 320
DOMAINS = ("general", "phone")


@nemo_like.register_encoder("gru")
class GruEncoder(nemo_like.Encoder):
    """It runs forwards only, so padding cannot reach a clip's frames."""

    def __init__(self, output_width: int, width: int = 128) -> None:
        super().__init__(output_width=output_width, width=width)
        self.norm = nn.LayerNorm(FFT_SIZE // 2 + 1)
        self.gru = nn.GRU(FFT_SIZE // 2 + 1, width, batch_first=True)
        self.out = nn.Linear(width, output_width)

    def extract(self, audio: Tensor, audio_lens: Tensor, window: str) -> tuple[Tensor, Tensor]:
        taper = torch.hann_window(FFT_SIZE, device=audio.device)
        spectrum = torch.stft(audio, FFT_SIZE, HOP, window=taper, pad_mode="constant", return_complex=True)
        return spectrum.abs().log1p(), audio_lens // HOP + 1

    def forward(self, features: Tensor, frame_lens: Tensor) -> tuple[Tensor, Tensor]:
        states, _ = self.gru(self.norm(features.transpose(1, 2)))
        return self.out(states), frame_lens


@nemo_like.register_prompt_format("domain")
class DomainPrompt(nemo_like.PromptFormat):
    """The language, then the kind of recording, from a row's `domain` field."""

    special_tokens = tuple(f"<|domain:{name}|>" for name in DOMAINS)
    slots = ("domain",)

    def resolve(self, slots: Mapping[str, Any]) -> Mapping[str, Any]:
        domain = slots.get("domain", DOMAINS[0])
        if domain not in DOMAINS:
            raise nemo_like.InputError(f"domain is {domain!r}. Use one of: {', '.join(DOMAINS)}.")
        return {**super().resolve(slots), "domain": domain}

    def encode(self, slots: Mapping[str, Any]) -> list[int]:
        names = (slots["target_lang"], f"domain:{slots['domain']}")
        return [self.tokenizer.token_id(f"<|{name}|>") for name in names]
