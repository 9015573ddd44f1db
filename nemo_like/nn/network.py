"""A whole speech-to-text network: audio and tokens in, logits or a loss out."""

import torch
from torch import Tensor, nn

from nemo_like.nn.attention import length_mask
from nemo_like.nn.cache import CrossCache
from nemo_like.nn.decoder import Decoder
from nemo_like.nn.encoder import Encoder
from nemo_like.nn.loss import IGNORED, SoftTargets, summed_cross_entropy, summed_divergence
from nemo_like.nn.sparse_window import SAMPLED
from nemo_like.nn.spec_augment import SpecAugment
from nemo_like.nn.whisper import HOP


def _blank_padding(features: Tensor, audio_lens: Tensor, is_chosen: Tensor) -> Tensor:
    """Zeros after the chosen clips: faster-whisper and OpenAI's code pad the features, not the audio."""
    is_padding = ~length_mask(audio_lens // HOP, features.shape[-1]) & is_chosen[:, None]
    return features.masked_fill(is_padding[:, None], 0.0)


class EncoderDecoder(nn.Module):
    """An audio encoder, and the text decoder that attends to it."""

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
        padding = "fit" if window == SAMPLED else window
        features, frame_lens = self.encoder.extract(audio, audio_lens, padding)
        if augment is not None:
            speech_frames = frame_lens * audio_lens // self.encoder.padded_samples(audio_lens, padding)
            features = augment(features, speech_frames)
        if is_blank_padded is not None and window != "fit":
            features = _blank_padding(features, audio_lens, is_blank_padded)
        if window != SAMPLED:
            return self.decoder.cross_cache(*self.encoder(features, frame_lens))
        output, log_weights = self.encoder.forward_sampled(features)
        lengths = torch.full_like(frame_lens, output.shape[1])
        return self.decoder.cross_cache(output, lengths, log_weights.expand(len(output), -1))

    def summed_loss(
        self,
        cross: CrossCache,
        tokens: Tensor,
        is_target: Tensor,
        token_dropout: float = 0.0,
        smoothing: float = 0.0,
    ) -> Tensor:
        """Cross-entropy summed over the `tokens` (batch, time) where `is_target` (batch, time) is true.

        With probability `token_dropout`, an earlier target is shown to the decoder as the row's first token
        instead, so that it relies on the audio and does not memorise a small corpus.
        """
        decoder, inputs = self.decoder, tokens[:, :-1]
        if token_dropout:
            is_dropped = is_target[:, :-1] & (torch.rand(inputs.shape, device=inputs.device) < token_dropout)
            inputs = torch.where(is_dropped, inputs[:, :1], inputs)
        targets = tokens.masked_fill(~is_target, IGNORED)[:, 1:]
        hidden = decoder(inputs, cross)
        return summed_cross_entropy(hidden, decoder.output_table, decoder.output_bias, targets, smoothing)

    def target_logits(self, cross: CrossCache, tokens: Tensor, is_target: Tensor) -> Tensor:
        """The logits (targets, vocabulary) that predict the tokens where `is_target`, row after row."""
        return self.decoder.logits(self.decoder(tokens[:, :-1], cross)[is_target[:, 1:]])

    def forward(
        self,
        audio: Tensor,
        audio_lens: Tensor,
        tokens: Tensor,
        is_target: Tensor | None,
        window: str,
        augment: SpecAugment | None = None,
        token_dropout: float = 0.0,
        is_blank_padded: Tensor | None = None,
        soft_targets: SoftTargets | None = None,
        *,
        smoothing: float = 0.0,
    ) -> Tensor:
        """The summed loss, or with no `is_target` the logits (batch, time - 1, vocabulary).

        Training must come through here, since FSDP gathers the weights outside the layers around this call.
        """
        cross = self.encode(audio, audio_lens, window, augment, is_blank_padded)
        if is_target is None:
            return self.decoder.logits(self.decoder(tokens[:, :-1], cross))
        if soft_targets is None:
            return self.summed_loss(cross, tokens, is_target, token_dropout, smoothing)
        return summed_divergence(self.target_logits(cross, tokens, is_target), soft_targets)
