"""An audio encoder and the text decoder, as one module."""

import torch
from torch import Tensor, nn

from nemo_like.nn.cache import CrossCache
from nemo_like.nn.decoder import Decoder
from nemo_like.nn.encoder import Encoder
from nemo_like.nn.loss import IGNORED, SoftTargets, summed_cross_entropy, summed_divergence
from nemo_like.nn.sparse_window import SAMPLED, blank_padding, encode_sampled
from nemo_like.nn.spec_augment import SpecAugment
from nemo_like.nn.whisper import WhisperEncoder


class EncoderDecoder(nn.Module):
    def __init__(self, encoder: Encoder, decoder: Decoder) -> None:
        super().__init__()
        self.encoder = encoder
        self.decoder = decoder

    def encode(
        self,
        audio: Tensor,
        audio_lens: Tensor,
        window: str,
        augment: SpecAugment | None = None,
        is_blank_padded: Tensor | None = None,
    ) -> CrossCache:
        """Zero-padded audio (batch, samples) -> what the decoder attends to.

        `is_blank_padded` (batch,) marks the rows of a long window that are padded with zero features.
        """
        heard = "fit" if window == SAMPLED else window
        features, frame_lens = self.encoder.extract(audio, audio_lens, heard)
        if augment is not None:
            features = augment(
                features, frame_lens * audio_lens // self.encoder.padded_samples(audio_lens, heard)
            )
        if is_blank_padded is not None and window != "fit":
            features = blank_padding(features, audio_lens, is_blank_padded)
        if window != SAMPLED:
            return self.decoder.cross_cache(*self.encoder(features, frame_lens))
        assert isinstance(self.encoder, WhisperEncoder)
        encoded, bias = encode_sampled(self.encoder, features)
        cross = self.decoder.cross_cache(encoded, torch.full_like(frame_lens, encoded.shape[1]))
        cross.mask = bias
        return cross

    def summed_loss(
        self,
        cross: CrossCache,
        tokens: Tensor,
        is_target: Tensor,
        hidden: float = 0.0,
        smoothing: float = 0.0,
    ) -> Tensor:
        """Cross-entropy summed over the `tokens` (batch, time) where `is_target` (batch, time) is true.

        A share `hidden` of the earlier targets is shown to the decoder as the row's first token instead, so
        that it listens rather than recites a small corpus.
        """
        decoder, inputs = self.decoder, tokens[:, :-1]
        if hidden:
            is_hidden = is_target[:, :-1] & (torch.rand(inputs.shape, device=inputs.device) < hidden)
            inputs = torch.where(is_hidden, inputs[:, :1], inputs)
        weight = decoder.embedding if decoder.output_weight is None else decoder.output_weight
        targets = tokens.masked_fill(~is_target, IGNORED)[:, 1:]
        outputs = decoder(inputs, cross)
        return summed_cross_entropy(outputs, weight, decoder.output_bias, targets, smoothing)

    def target_logits(self, cross: CrossCache, tokens: Tensor, is_target: Tensor) -> Tensor:
        """(targets, vocabulary), row after row."""
        return self.decoder.logits(self.decoder(tokens[:, :-1], cross)[is_target[:, 1:]])

    def forward(
        self,
        audio: Tensor,
        audio_lens: Tensor,
        tokens: Tensor,
        is_target: Tensor | None,
        window: str,
        augment: SpecAugment | None = None,
        hidden: float = 0.0,
        is_blank_padded: Tensor | None = None,
        soft_targets: SoftTargets | None = None,
        *,
        smoothing: float = 0.0,
    ) -> Tensor:
        """The summed loss, or with no `is_target` the logits (batch, time - 1, vocabulary).

        Sharding gathers the weights outside the layers around this call.
        """
        cross = self.encode(audio, audio_lens, window, augment, is_blank_padded)
        if is_target is None:
            return self.decoder.logits(self.decoder(tokens[:, :-1], cross))
        if soft_targets is None:
            return self.summed_loss(cross, tokens, is_target, hidden, smoothing)
        return summed_divergence(self.target_logits(cross, tokens, is_target), soft_targets)
