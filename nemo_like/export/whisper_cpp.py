"""`--to whisper.cpp`: a Whisper model as one GGML file, which is checked through pywhispercpp."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nemo_like.errors import InputError
from nemo_like.export.runtime import Runtime, fitted_positions, keywords, task_of
from nemo_like.formats import ggml
from nemo_like.formats.whisper_hf import Whisper
from nemo_like.formats.whisper_openai import borrowed_codes, dimensions, in_stock_layout, stock_code
from nemo_like.model import Model
from nemo_like.text.prompt import Slots

# What `suppress_nst` forbids, with or without a space before it, and then what it forbids only after one.
_NON_SPEECH = (
    *'"#()*+/:;<=>@[\\]^_`{|}~「」『』♩♪♫♬♭♮♯',
    *("<<", ">>", "<<<", ">>>", "--", "---", "-(", "-[", "('", '("', "((", "))", "(((", ")))"),
    *("[[", "]]", "{{", "}}", "♪♪", "♪♪♪"),
)
_NON_SPEECH_OPENINGS = ("-", "'")


class WhisperCpp(Runtime):
    """Whisper in whisper.cpp."""

    target = name = "whisper.cpp"
    family, file_name = Whisper, "ggml-model.bin"
    package = module = "pywhispercpp"
    precision, quantizations = "fp16", ("q8_0", "q5_0")
    can_fit_window = True
    long_seconds = 1200.0

    @cached_property
    def _stock(self) -> Model:
        return in_stock_layout(self.model, self.name)

    def require_representable(self) -> None:
        sizes = dimensions(self._stock)
        if sizes["n_audio_head"] != sizes["n_text_head"]:
            raise InputError(
                "whisper.cpp needs as many attention heads in the decoder as in the encoder, and this model "
                f"has {sizes['n_text_head']} and {sizes['n_audio_head']}. Use --to ctranslate2."
            )
        if self.quantize and sizes["n_text_state"] % ggml.BLOCK_SIZE:
            raise InputError(
                f"{self.quantize} needs a width that is a multiple of {ggml.BLOCK_SIZE}, and this model's is "
                f"{sizes['n_text_state']}. Leave out --quantize."
            )

    def write(self, path: Path) -> None:
        ggml.write_file(self._stock, path, self.quantize or self.precision)

    def language_codes(self) -> dict[str, str]:
        return borrowed_codes(self.model, self.name)

    def title(self) -> str:
        return super().title().replace(self.name, f"{self.name} through {self.package}")

    @cached_property
    def _suppresses_non_speech(self) -> bool:
        """It takes no list of tokens, only a switch for the stock one, which a tuned model may have left."""
        spaced = (f" {symbol}" for symbol in (*_NON_SPEECH, *_NON_SPEECH_OPENINGS))
        forbidden = {piece.encode() for piece in (*_NON_SPEECH, *spaced)}
        tokenizer, suppressed = self.model.tokenizer, set(self.model.suppressed_tokens)
        allowed = (token for token in range(tokenizer.eos_id) if token not in suppressed)
        return forbidden.isdisjoint(map(tokenizer.bytes_of, allowed))

    def setup(self, location: str, device: str) -> str:
        kind, _, index = device.partition(":")
        context = {"use_gpu": kind != "cpu"} | ({"gpu_device": int(index)} if index else {})
        # Flash attention reads keys up to a multiple of 256, which past a short window are the last clip's.
        context |= {"flash_attn": False} if self.window == "fit" else {}
        return (
            "from pywhispercpp.model import Model\n"
            f"model = Model(\n    {location!r},\n"
            f"    context_params={context!r}, n_threads={torch.get_num_threads()}, print_progress=False,\n)"
        )

    def load(self, location: str, device: str) -> None:
        from pywhispercpp.utils import redirect_stderr

        # Its log does not go through Python's streams.
        with redirect_stderr(None):
            super().load(location, device)

    def run(self, call: str, audio: np.ndarray) -> str:
        from pywhispercpp.utils import redirect_stderr

        with redirect_stderr(None):
            return super().run(call, audio)

    def _request(self, slots: Slots) -> dict[str, Any]:
        language = stock_code(self.language_codes(), slots["source_lang"])
        return {"language": language, "translate": task_of(slots) == "translate"}

    def _call(self, slots: Slots, window: str, *, retries: bool = False) -> str:
        request = self._request(slots) | {"suppress_nst": self._suppresses_non_speech}
        # With these thresholds it samples again only where a text loops, and drops none as silence.
        search = {"temperature_inc": 0.2 * retries, "logprob_thold": -100.0, "no_speech_thold": 1.0}
        context = fitted_positions(self.model) if window == "fit" else 0
        return (
            f"segments = model.transcribe(\n    audio, {keywords(request)}, no_timestamps=True,\n"
            f"    {keywords(search)},\n    audio_ctx={context},\n)\n"
            "text = ' '.join(segment.text for segment in segments)"
        )

    def greedy_call(self, slots: Slots) -> str:
        return self._call(slots, self.window)

    def clip_call(self, slots: Slots) -> str:
        return self._call(slots, self.window, retries=True)

    def full_window_call(self, slots: Slots) -> str | None:
        return self._call(slots, "full") if self.window == "fit" else None

    def default_call(self, slots: Slots) -> str:
        # A Model keeps the settings of its earlier calls.
        return (
            f"fresh = Model(model.model_path, n_threads={torch.get_num_threads()}, print_progress=False)\n"
            f"segments = fresh.transcribe(audio, {keywords(self._request(slots))})\n"
            "text = ' '.join(segment.text for segment in segments)"
        )
