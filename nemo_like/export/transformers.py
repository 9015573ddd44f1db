"""`--to transformers`: a folder that `from_pretrained` loads. Each family has its own model class there."""

from pathlib import Path
from typing import Any, ClassVar

from nemo_like.audio import SAMPLE_RATE
from nemo_like.export.runtime import Runtime, keywords, task_of
from nemo_like.formats import canary_hf, whisper_hf
from nemo_like.text.prompt import Slots


class _Transformers(Runtime):
    target = name = package = module = "transformers"
    loads_as_model = True
    model_class: ClassVar[str]

    def setup(self, location: str, device: str) -> str:
        return (
            f"from transformers import AutoProcessor, {self.model_class}\n"
            f"processor = AutoProcessor.from_pretrained({location!r})\n"
            f"model = {self.model_class}.from_pretrained({location!r}).to({device!r})"
        )

    def _generate(self, request: dict[str, Any]) -> str:
        return (
            f"tokens = model.generate(**inputs.to(model.device){', ' * bool(request)}{keywords(request)})\n"
            "text = processor.decode(tokens[0], skip_special_tokens=True)"
        )


class TransformersWhisper(_Transformers):
    """Whisper in transformers."""

    family = whisper_hf.Whisper
    model_class = "WhisperForConditionalGeneration"
    long_seconds = 3600.0

    def require_representable(self) -> None:
        whisper_hf.whisper_parts(self.model, self.name)

    def write(self, path: Path) -> None:
        whisper_hf.write_folder(self.model, path)

    def _request(self, slots: Slots) -> dict[str, Any]:
        if self.model.prompt.language_probe is None:
            return {}
        # It knows an added language only by its token.
        return {"language": f"<|{slots['source_lang']}|>", "task": task_of(slots)}

    def greedy_call(self, slots: Slots) -> str:
        inputs = f"inputs = processor(audio, sampling_rate={SAMPLE_RATE}, return_tensors='pt')\n"
        return inputs + self._generate(self._request(slots))

    def default_call(self, slots: Slots) -> str:
        whole = {"truncation": False, "padding": "longest", "return_attention_mask": True}
        return (
            f"inputs = processor(\n    audio, sampling_rate={SAMPLE_RATE}, return_tensors='pt',\n"
            f"    {keywords(whole)},\n)\n"
        ) + self._generate(self._request(slots) | {"return_timestamps": True})


class TransformersCanary(_Transformers):
    """Canary in transformers."""

    family = canary_hf.Canary
    model_class = "CanaryForConditionalGeneration"

    def require_representable(self) -> None:
        canary_hf.require_representable(self.model)

    def write(self, path: Path) -> None:
        canary_hf.write_folder(self.model, path)

    def greedy_call(self, slots: Slots) -> str:
        languages = {"source_language": slots["source_lang"], "target_language": slots["target_lang"]}
        # The shorter apply_transcription_request refuses a language that the released models lack.
        return (
            f"request = { ({'type': 'text', **languages, 'punctuation': slots['pnc']})!r}\n"
            "chat = [[{'role': 'user', 'content': [{'type': 'audio', 'audio': audio}, request]}]]\n"
            "inputs = processor.apply_chat_template(\n"
            "    chat, add_generation_prompt=True, tokenize=True, return_dict=True\n)\n"
        ) + self._generate({})
