"""`--to openai`: a Whisper model as the `.pt` file that OpenAI's own package loads."""

import zlib
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nemo_like.errors import InputError
from nemo_like.export.runtime import Runtime, fitted_positions, keywords, suppressed_list, task_of
from nemo_like.formats import whisper_openai
from nemo_like.formats.whisper_hf import Whisper
from nemo_like.model import Model
from nemo_like.text.prompt import Slots

# The CRC-32 of the text tokens that the package ships, a line each: the English-only ones, and the others.
_SHIPPED_TOKENS = (0x4FE18F93, 0x0B06AC2B)
# The package's own policy for a text that loops, which its `transcribe` has and its `decode` lacks.
_LOOP_RATIO, _TEMPERATURES = 2.4, (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)


class OpenAiWhisper(Runtime):
    """Whisper in openai-whisper."""

    target, family, file_name = "openai", Whisper, "model.pt"
    name, package, module = "openai-whisper", "openai-whisper", "whisper"
    loads_as_model = can_fit_window = True
    long_seconds = 1200.0

    @cached_property
    def _stock(self) -> Model:
        return whisper_openai.in_stock_layout(self.model, self.name)

    def require_representable(self) -> None:
        tokenizer = self._stock.tokenizer
        if zlib.crc32(b"\n".join(map(tokenizer.bytes_of, range(tokenizer.eos_id)))) not in _SHIPPED_TOKENS:
            raise InputError(
                "openai-whisper spells text with its own tokenizer, and this model has another. "
                "Use --to whisper.cpp or --to transformers."
            )

    def write(self, path: Path) -> None:
        whisper_openai.write_file(self._stock, path)

    def language_codes(self) -> dict[str, str]:
        return whisper_openai.borrowed_codes(self.model, self.name)

    def setup(self, location: str, device: str) -> str:
        listed = suppressed_list(self._stock)
        return f"import whisper\nmodel = whisper.load_model({location!r}, device={device!r})\n{listed}"

    def run(self, call: str, audio: np.ndarray) -> str:
        # By default it samples where it doubts a text, and a check should give the same figures twice.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return super().run(call, audio)

    def _request(self, slots: Slots) -> dict[str, Any]:
        language = whisper_openai.stock_code(self.language_codes(), slots["source_lang"])
        return {"language": language, "task": task_of(slots)}

    def _call(self, slots: Slots, window: str, temperatures: tuple[float, ...] = (0.0,)) -> str:
        length = f", {self.model.network.encoder.samples_per_frame} * size" if window == "fit" else ""
        # It would suppress the stock tokens and not this model's, and it adds to the list that it is given.
        call = (
            f"mel = whisper.log_mel_spectrogram(whisper.pad_or_trim(audio{length}), model.dims.n_mels)\n"
            f"for temperature in {temperatures!r}:  # until the text does not loop\n"
            "    result = model.decode(\n"
            f"        mel.to(model.device), {keywords(self._request(slots))}, temperature=temperature,\n"
            "        suppress_tokens=list(suppressed), without_timestamps=True, fp16=False,\n    )\n"
            f"    if result.compression_ratio <= {_LOOP_RATIO}:\n        break\n"
            "text = result.text"
        )
        if window == "full":
            return call
        # Its encoder takes exactly as many positions as its table has.
        return (
            f"size, positions = {fitted_positions(self.model)}, model.encoder.positional_embedding\n"
            f"model.encoder.positional_embedding = positions[:size]\n{call}\n"
            "model.encoder.positional_embedding = positions"
        )

    def greedy_call(self, slots: Slots) -> str:
        return self._call(slots, self.window)

    def clip_call(self, slots: Slots) -> str:
        return self._call(slots, self.window, _TEMPERATURES)

    def full_window_call(self, slots: Slots) -> str | None:
        return self._call(slots, "full") if self.window == "fit" else None

    def default_call(self, slots: Slots) -> str:
        return f"text = model.transcribe(audio, {keywords(self._request(slots))})['text']"
