"""An audio encoder and the text decoder, as one module."""

import torch.nn.functional as F
from torch import Tensor, nn

from nemo_like.nn.cache import CrossCache
from nemo_like.nn.decoder import Decoder
from nemo_like.nn.spec_augment import SpecAugment
from nemo_like.nn.whisper_encoder import HOP, WhisperEncoder


class EncoderDecoder(nn.Module):
    def __init__(self, encoder: WhisperEncoder, decoder: Decoder) -> None:
        super().__init__()
        self.encoder = encoder
        self.decoder = decoder

    def listen(
        self, audio: Tensor, audio_lens: Tensor, window: str, augment: SpecAugment | None = None
    ) -> CrossCache:
        """Zero-padded audio (batch, samples) -> what the decoder attends to."""
        features, frame_lens = self.encoder.extract(audio, audio_lens, window)
        if augment is not None:
            features = augment(features, audio_lens // HOP)
        return self.decoder.listen(*self.encoder(features, frame_lens))

    def summed_loss(self, cross: CrossCache, tokens: Tensor, is_target: Tensor) -> Tensor:
        """Cross-entropy summed over the `tokens` (batch, time) where `is_target` (batch, time) is true."""
        hidden = self.decoder(tokens[:, :-1], cross)
        wanted = is_target[:, 1:]
        return F.cross_entropy(self.decoder.logits(hidden[wanted]), tokens[:, 1:][wanted], reduction="sum")
