"""The few lines of Python that run an export in its runtime.

A check runs these very lines, so what it prints is what it ran. Every value enters them through `repr`.
"""

import io
import logging
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib import metadata
from typing import Any, ClassVar

import numpy as np

from nemo_like.audio import SAMPLE_RATE
from nemo_like.formats.ctranslate2_export import language_codes
from nemo_like.model import Model
from nemo_like.text.prompt import Slots
from nemo_like.text.whisper import WhisperPrompt

_WHISPER_MAX_TOKENS = 448


def _keywords(values: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in values.items())


def _task(slots: Slots) -> str:
    return "transcribe" if slots["source_lang"] == slots["target_lang"] else "translate"


@contextmanager
def _hushed() -> Iterator[None]:
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


class Runtime:
    """A call turns `audio` into `text`, with the names that `setup` defines."""

    name: ClassVar[str]
    package: ClassVar[str]
    module: ClassVar[str]
    install: ClassVar[str] = "pip install 'nemo_like[export]'"
    # The most audio that is scored as long recordings. Attention over a whole one grows with its square.
    long_seconds: ClassVar[float] = 300.0
    # What makes the runtime hear a clip exactly as we do, if it would not.
    padding: ClassVar[str | None] = None

    def __init__(self, model: Model, device: str) -> None:
        self.model, self.device = model, device
        self._names: dict[str, Any] = {}

    def setup(self, location: str) -> str:
        raise NotImplementedError

    def greedy_call(self, slots: Slots) -> str:
        """For one window, decoded as we do."""
        raise NotImplementedError

    def default_call(self, slots: Slots) -> str:
        """For a long recording, with nothing set but the languages."""
        return self.greedy_call(slots)

    def example(self, location: str, slots: Slots) -> str:
        audio = f"# audio: mono float32 samples at {SAMPLE_RATE // 1000} kHz"
        return "\n".join([self.setup(location), audio, self.greedy_call(slots)])

    def title(self) -> str:
        try:
            return f"{self.name} {metadata.version(self.package)}"
        except metadata.PackageNotFoundError:
            return self.name

    def load(self, location: str) -> None:
        with _hushed(), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            exec(self.setup(location), self._names)

    def run(self, call: str, audio: np.ndarray) -> str:
        names = self._names | {"audio": audio}
        with _hushed():
            exec(call, names)
        return str(names["text"]).strip()


class FasterWhisper(Runtime):
    name, package, module = "faster-whisper", "faster-whisper", "faster_whisper"
    long_seconds = 3600.0
    # It fills the rest of a window with features of zero, which are not those of silence.
    padding = "import numpy; audio = numpy.pad(audio, (0, 480000 - len(audio)))"

    def setup(self, location: str) -> str:
        kind, _, index = self.device.partition(":")
        place = {"device": kind} | ({"device_index": int(index)} if index else {})
        listed = textwrap.fill(
            f"suppressed = {self.model.suppressed_tokens!r}", 100, subsequent_indent="    "
        )
        return (
            "from faster_whisper import WhisperModel\n"
            f"model = WhisperModel({location!r}, {_keywords(place)}, compute_type='float32')\n{listed}"
        )

    def load(self, location: str) -> None:
        import ctranslate2

        # By default it samples where it doubts a text, and a check should give the same figures twice.
        ctranslate2.set_random_seed(0)
        super().load(location)

    def _request(self, slots: Slots) -> dict[str, Any]:
        # A language that has lent its code may still be detected by us, and then shows as a difference.
        request = {"language": language_codes(self.model).get(slots["source_lang"], slots["source_lang"])}
        return request | ({"task": "translate"} if _task(slots) == "translate" else {})

    def greedy_call(self, slots: Slots) -> str:
        search = {"beam_size": 1, "temperature": 0.0, "without_timestamps": True, "no_speech_threshold": None}
        request = self._request(slots)
        if self.model.max_tokens < _WHISPER_MAX_TOKENS:
            request["max_new_tokens"] = self.model.max_tokens - len(self.model.prompt.encode(slots))
        # It would suppress the stock tokens and not this model's, and it adds to the list that it is given.
        return (
            "segments, _ = model.transcribe(\n"
            f"    audio, {_keywords(request)}, suppress_tokens=list(suppressed),\n"
            f"    {_keywords(search)},\n)\n"
            "text = ''.join(segment.text for segment in segments)"
        )

    def default_call(self, slots: Slots) -> str:
        return (
            f"segments, _ = model.transcribe(audio, {_keywords(self._request(slots))})\n"
            "text = ''.join(segment.text for segment in segments)"
        )


class _Transformers(Runtime):
    name = package = module = "transformers"
    model_class: ClassVar[str]

    def setup(self, location: str) -> str:
        return (
            f"from transformers import AutoProcessor, {self.model_class}\n"
            f"processor = AutoProcessor.from_pretrained({location!r})\n"
            f"model = {self.model_class}.from_pretrained({location!r}).to({self.device!r})"
        )

    def _generate(self, request: dict[str, Any]) -> str:
        return (
            f"tokens = model.generate(**inputs.to(model.device){', ' * bool(request)}{_keywords(request)})\n"
            "text = processor.decode(tokens[0], skip_special_tokens=True)"
        )


class TransformersWhisper(_Transformers):
    model_class = "WhisperForConditionalGeneration"
    long_seconds = 3600.0

    def _request(self, slots: Slots) -> dict[str, Any]:
        if self.model.prompt.language_probe is None:
            return {}
        # It knows an added language only by its token.
        return {"language": f"<|{slots['source_lang']}|>", "task": _task(slots)}

    def greedy_call(self, slots: Slots) -> str:
        inputs = f"inputs = processor(audio, sampling_rate={SAMPLE_RATE}, return_tensors='pt')\n"
        return inputs + self._generate(self._request(slots))

    def default_call(self, slots: Slots) -> str:
        whole = {"truncation": False, "padding": "longest", "return_attention_mask": True}
        return (
            f"inputs = processor(\n    audio, sampling_rate={SAMPLE_RATE}, return_tensors='pt',\n"
            f"    {_keywords(whole)},\n)\n"
        ) + self._generate(self._request(slots) | {"return_timestamps": True})


class TransformersCanary(_Transformers):
    model_class = "CanaryForConditionalGeneration"

    def greedy_call(self, slots: Slots) -> str:
        languages = {"source_language": slots["source_lang"], "target_language": slots["target_lang"]}
        # The shorter apply_transcription_request refuses a language that the released models lack.
        return (
            f"request = { ({'type': 'text', **languages, 'punctuation': slots['pnc']})!r}\n"
            "chat = [[{'role': 'user', 'content': [{'type': 'audio', 'audio': audio}, request]}]]\n"
            "inputs = processor.apply_chat_template(\n"
            "    chat, add_generation_prompt=True, tokenize=True, return_dict=True\n)\n"
        ) + self._generate({})


class Nemo(Runtime):
    name, package, module = "NeMo", "nemo_toolkit", "nemo"
    install = "pip install 'nemo_toolkit[asr]'"

    def setup(self, location: str) -> str:
        return (
            "from nemo.collections.asr.models import ASRModel\n"
            f"model = ASRModel.restore_from({location!r}, map_location={self.device!r}).eval()"
        )

    def greedy_call(self, slots: Slots) -> str:
        request = {key: slots[key] for key in ("source_lang", "target_lang")}
        request["pnc"] = "yes" if slots["pnc"] else "no"
        # Only the first prompt format has a token for the task.
        if "itn" not in self.model.prompt.slots:
            request["task"] = "asr" if _task(slots) == "transcribe" else "ast"
        return f"text = model.transcribe([audio], {_keywords(request)}, verbose=False)[0].text"


def runtime_of(model: Model, target: str, device: str) -> Runtime:
    family = TransformersWhisper if isinstance(model.prompt, WhisperPrompt) else TransformersCanary
    kinds: dict[str, type[Runtime]] = {"transformers": family, "nemo": Nemo, "ctranslate2": FasterWhisper}
    return kinds[target](model, device)
