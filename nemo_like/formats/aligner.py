"""The CTC model that some Canary archives bundle for word times. It is loaded when times are first asked."""

import io
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_like.audio import SAMPLE_RATE
from nemo_like.errors import InputError
from nemo_like.formats import nemo
from nemo_like.formats.weights import reading
from nemo_like.logging import warn
from nemo_like.model import Model
from nemo_like.nn.fastconformer import FastConformer
from nemo_like.text.sentencepiece import SPACE, parse_pieces, text_processor
from nemo_like.text.words import is_spoken

_CONFIG, _WEIGHTS = "timestamps_asr_model_config.yaml", "timestamps_asr_model_weights.ckpt"
_HEAD = "decoder.decoder_layers.0"


@dataclass(frozen=True)
class Aligner:
    """A small CTC model whose frames a transcript is force-aligned to, to time its words."""

    encoder: FastConformer
    # The weight and bias that give each piece's logit, and last the blank's.
    head: tuple[Tensor, Tensor]
    processor: Any

    @property
    def frame_seconds(self) -> float:
        return self.encoder.config.hop * self.encoder.config.subsampling_factor / SAMPLE_RATE

    def encode(self, word: str) -> list[int]:
        return self.processor.encode(word.strip())

    def is_punctuation(self, token: int) -> bool:
        piece = self.processor.id_to_piece(token)
        return piece != SPACE and not is_spoken(piece)

    def log_probs(self, samples: Tensor) -> Tensor:
        """Audio (samples,) -> log probabilities (frames, pieces + 1), with the blank last."""
        encoder = self.encoder.to(samples.device)
        lengths = torch.tensor([len(samples)], device=samples.device)
        frames, lengths = encoder(*encoder.extract(samples[None], lengths, "fit"))
        logits = F.linear(frames[0, : lengths[0]], *(tensor.to(samples.device) for tensor in self.head))
        return logits.float().log_softmax(dim=-1)


def _load(model: Model) -> Aligner:
    def read(name: str) -> bytes:
        with model.attachments[name].open() as (content, _):
            return content.read()

    with reading(model.attachments[_WEIGHTS].path):
        config = nemo.parse_yaml(read(_CONFIG).decode())
        weights = nemo.read_weights(io.BytesIO(read(_WEIGHTS)))
        head = (weights.pop(f"{_HEAD}.weight")[..., 0].float(), weights.pop(f"{_HEAD}.bias").float())
        with torch.device("meta"):
            encoder = FastConformer(**nemo.read_encoder(config, config["encoder"]["d_model"]))
        encoder.load_state_dict({n.removeprefix("encoder."): t for n, t in weights.items()}, assign=True)
        tokenizer = read(nemo.member_name(config["tokenizer"]["model_path"]))
        return Aligner(encoder.float().eval(), head, text_processor(parse_pieces(tokenizer)))


_LOADED: WeakKeyDictionary[Model, Aligner | None] = WeakKeyDictionary()


def aligner_of(model: Model) -> Aligner | None:
    """The model's aligner, if it has one that loads. Each model's is read once."""
    if model not in _LOADED:
        try:
            _LOADED[model] = _load(model) if {_CONFIG, _WEIGHTS} <= model.attachments.keys() else None
        except InputError as error:
            warn(f"the model's aligner did not load, so times come from attention. {error}")
            _LOADED[model] = None
    return _LOADED[model]
