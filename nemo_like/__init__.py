"""Fine-tune and run prompted speech-to-text models. The names in `__all__` are the public API."""

import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nemo_like.align import align
    from nemo_like.api import SpeechModel, evaluate, load, transcribe
    from nemo_like.audio.synthesis import Synthesizer
    from nemo_like.audio.video import tile_images, video_steps
    from nemo_like.check.run import check
    from nemo_like.data.dataset import PromptedAudioToTextLhotseDataset, PromptedAudioToTextMiniBatch
    from nemo_like.data.shard import shard
    from nemo_like.data.sources import Source, register_source
    from nemo_like.errors import InputError
    from nemo_like.export.run import export
    from nemo_like.formats.families import register_encoder, register_prompt_format
    from nemo_like.inference.results import Transcript
    from nemo_like.nn.encoder import Encoder
    from nemo_like.registry import register_synthesizer
    from nemo_like.serve.run import serve
    from nemo_like.text.prompt import PromptFormat
    from nemo_like.text.tokenizer import IncrementalDecoder
    from nemo_like.training.datamodule import SpeechDataModule
    from nemo_like.training.module import SpeechModule
    from nemo_like.training.run import train
    from nemo_like.viewer import view

__version__ = "0.1.0"

__all__ = [
    "Encoder",
    "IncrementalDecoder",
    "InputError",
    "PromptFormat",
    "PromptedAudioToTextLhotseDataset",
    "PromptedAudioToTextMiniBatch",
    "Source",
    "SpeechDataModule",
    "SpeechModel",
    "SpeechModule",
    "Synthesizer",
    "Transcript",
    "align",
    "check",
    "evaluate",
    "export",
    "load",
    "register_encoder",
    "register_prompt_format",
    "register_source",
    "register_synthesizer",
    "serve",
    "shard",
    "tile_images",
    "train",
    "transcribe",
    "video_steps",
    "view",
]

# Imported on first use, so that `import nemo_like` and `--help` do not wait for torch.
_HOMES = {
    "Encoder": "nn.encoder",
    "IncrementalDecoder": "text.tokenizer",
    "InputError": "errors",
    "PromptFormat": "text.prompt",
    "PromptedAudioToTextLhotseDataset": "data.dataset",
    "PromptedAudioToTextMiniBatch": "data.dataset",
    "Source": "data.sources",
    "SpeechDataModule": "training.datamodule",
    "SpeechModel": "api",
    "SpeechModule": "training.module",
    "Synthesizer": "audio.synthesis",
    "Transcript": "inference.results",
    "align": "align",
    "check": "check.run",
    "evaluate": "api",
    "export": "export.run",
    "load": "api",
    "register_encoder": "formats.families",
    "register_prompt_format": "formats.families",
    "register_source": "data.sources",
    "register_synthesizer": "registry",
    "serve": "serve.run",
    "shard": "data.shard",
    "tile_images": "audio.video",
    "train": "training.run",
    "transcribe": "api",
    "video_steps": "audio.video",
    "view": "viewer",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nemo_like' has no attribute {name!r}")
    return getattr(import_module(f"nemo_like.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


class _Package(ModuleType):
    """Python binds an imported submodule to its package, which would hide a function such as `check`."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _HOMES or not isinstance(value, ModuleType):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
