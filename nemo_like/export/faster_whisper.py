"""`--to ctranslate2`: Whisper for faster-whisper."""

import textwrap
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from nemo_like.errors import InputError
from nemo_like.export.runtime import Runtime, keywords, task_of
from nemo_like.formats import ctranslate2
from nemo_like.formats.whisper_hf import Whisper
from nemo_like.text.prompt import Slots

# It decodes up to this many tokens, whatever the model can hold.
_WHISPER_MAX_TOKENS = 448


class FasterWhisper(Runtime):
    """Whisper in faster-whisper, which runs it on CTranslate2."""

    target, family = "ctranslate2", Whisper
    name, package, module = "faster-whisper", "faster-whisper", "faster_whisper"
    long_seconds = 3600.0
    # It fills the rest of a window with features of zero, which are not those of silence.
    padding = "import numpy; audio = numpy.pad(audio, (0, 480000 - len(audio)))"

    @classmethod
    def require_writer(cls) -> None:
        if find_spec("ctranslate2") is None:
            raise InputError(f"Writing for CTranslate2 needs its package. Run: {cls.install}")

    def require_representable(self) -> None:
        ctranslate2.require_representable(self.model)

    def write(self, path: Path) -> None:
        ctranslate2.write_folder(self.model, path)

    def language_codes(self) -> dict[str, str]:
        return ctranslate2.language_codes(self.model)

    def setup(self, location: str, device: str) -> str:
        kind, _, index = device.partition(":")
        place = {"device": kind} | ({"device_index": int(index)} if index else {})
        listed = textwrap.fill(
            f"suppressed = {self.model.suppressed_tokens!r}", 100, subsequent_indent="    "
        )
        return (
            "from faster_whisper import WhisperModel\n"
            f"model = WhisperModel({location!r}, {keywords(place)}, compute_type='float32')\n{listed}"
        )

    def load(self, location: str, device: str) -> None:
        from ctranslate2 import set_random_seed

        # By default it samples where it doubts a text, and a check should give the same figures twice.
        set_random_seed(0)
        super().load(location, device)

    def _request(self, slots: Slots) -> dict[str, Any]:
        # A language that has lent its code may still be detected by us, and then shows as a difference.
        request = {"language": self.language_codes().get(slots["source_lang"], slots["source_lang"])}
        return request | ({"task": "translate"} if task_of(slots) == "translate" else {})

    def greedy_call(self, slots: Slots) -> str:
        search = {"beam_size": 1, "temperature": 0.0, "without_timestamps": True, "no_speech_threshold": None}
        request = self._request(slots)
        if self.model.max_tokens < _WHISPER_MAX_TOKENS:
            request["max_new_tokens"] = self.model.max_tokens - len(self.model.prompt.encode(slots))
        # It would suppress the stock tokens and not this model's, and it adds to the list that it is given.
        return (
            "segments, _ = model.transcribe(\n"
            f"    audio, {keywords(request)}, suppress_tokens=list(suppressed),\n"
            f"    {keywords(search)},\n)\n"
            "text = ''.join(segment.text for segment in segments)"
        )

    def default_call(self, slots: Slots) -> str:
        return (
            f"segments, _ = model.transcribe(audio, {keywords(self._request(slots))})\n"
            "text = ''.join(segment.text for segment in segments)"
        )
