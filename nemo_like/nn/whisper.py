"""Whisper's log-mel features and audio encoder, on the full window or one fitted to the clip."""

from dataclasses import asdict, dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_like.nn.attention import Attention, FeedForward, key_mask, length_mask, round_up
from nemo_like.nn.encoder import Encoder

FFT_SIZE = 400
HOP = 160
SAMPLES_PER_POSITION = 2 * HOP
# This much silence ends in two positions that hear nothing of the clip.
_REACH = 5 * SAMPLES_PER_POSITION
# Each new size costs the convolutions a new kernel.
_SIZE_STEP = 50 * SAMPLES_PER_POSITION


@dataclass(frozen=True)
class WhisperEncoderConfig:
    num_mels: int
    width: int
    num_heads: int
    num_layers: int
    inner_width: int
    max_positions: int = 1500
    # Silence after the clip in a fitted window, 20 ms a position: the decoder's cue that speech has ended.
    tail_positions: int = 25


class WhisperFeatures(nn.Module):
    mel_filters: Tensor

    def __init__(self, num_mels: int) -> None:
        super().__init__()
        self.register_buffer("mel_filters", torch.empty(num_mels, FFT_SIZE // 2 + 1))

    def forward(self, audio: Tensor) -> Tensor:
        """(batch, samples) at 16 kHz -> (batch, mels, samples // HOP), in fp32 whatever the autocast."""
        with torch.autocast(audio.device.type, enabled=False):
            window = torch.hann_window(FFT_SIZE, device=audio.device)
            spectrum = torch.stft(audio.float(), FFT_SIZE, HOP, window=window, return_complex=True)[..., :-1]
            power = spectrum.real.square() + spectrum.imag.square()
            log_mel = (self.mel_filters.float() @ power).clamp(min=1e-10).log10()
            floor = log_mel.amax(dim=(1, 2), keepdim=True) - 8.0
            return (torch.maximum(log_mel, floor) + 4.0) / 4.0


class EncoderLayer(nn.Module):
    def __init__(self, config: WhisperEncoderConfig) -> None:
        super().__init__()
        self.self_attention_norm = nn.LayerNorm(config.width)
        self.self_attention = Attention(config.width, config.num_heads)
        self.feed_forward_norm = nn.LayerNorm(config.width)
        self.feed_forward = FeedForward(config.width, config.inner_width)

    def forward(self, x: Tensor, mask: Tensor | None, kept: Tensor | None = None) -> Tensor:
        """With `kept`, only those positions of an unpacked `x` are computed. They still attend to all."""
        queries, keys, values = self.self_attention.project_all(self.self_attention_norm(x))
        if kept is not None:
            x, queries = x[:, kept], queries[:, :, kept]
        x = x + self.self_attention(queries, keys, values, mask)
        return x + self.feed_forward(self.feed_forward_norm(x))


class WhisperEncoder(Encoder):
    windows = ("fit", "full")
    is_all_state = True
    positions: Tensor

    def __init__(self, **settings: Any) -> None:
        config = WhisperEncoderConfig(**settings)
        super().__init__(**asdict(config))
        self.config = config
        self.max_samples = config.max_positions * SAMPLES_PER_POSITION
        self.features = WhisperFeatures(config.num_mels)
        self.conv1 = nn.Conv1d(config.num_mels, config.width, 3, padding=1)
        self.conv2 = nn.Conv1d(config.width, config.width, 3, stride=2, padding=1)
        self.register_buffer("positions", torch.empty(config.max_positions, config.width))
        self.layers = nn.ModuleList(EncoderLayer(config) for _ in range(config.num_layers))
        self.norm = nn.LayerNorm(config.width)

    def padded_samples(self, audio_lens: Tensor, window: str) -> Tensor:
        if window == "full":
            return torch.full_like(audio_lens, self.max_samples)
        positions = (audio_lens + SAMPLES_PER_POSITION - 1) // SAMPLES_PER_POSITION
        return ((positions + self.config.tail_positions) * SAMPLES_PER_POSITION).clamp(max=self.max_samples)

    def _require_fit(self, num_samples: int) -> None:
        if num_samples > self.max_samples:
            raise ValueError(
                f"A clip is longer than the encoder's {self.max_samples} samples. Chunk it first."
            )

    def extract(self, audio: Tensor, audio_lens: Tensor, window: str) -> tuple[Tensor, Tensor]:
        self._require_fit(int(audio_lens.max()))
        padded = self.padded_samples(audio_lens, window)
        return self.features(F.pad(audio, (0, int(padded.max()) - audio.shape[1]))), padded // HOP

    def _convolve(self, features: Tensor, frame_lens: Tensor) -> Tensor:
        # Zeros past a row's end are what the convolutions would see if the row were alone.
        inside = length_mask(frame_lens, features.shape[-1])[:, None]
        x = F.gelu(self.conv1(features.to(self.conv1.weight.dtype) * inside))
        return F.gelu(self.conv2(x * inside)).transpose(1, 2).contiguous()

    def transform(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """All that follows the convolutions, on (batch, positions, width)."""
        x = x + self.positions[: x.shape[1]]
        for layer in self.layers:
            x = layer(x, mask)
        return self.norm(x)

    def forward(self, features: Tensor, frame_lens: Tensor) -> tuple[Tensor, Tensor]:
        """(batch, mels, frames) -> (batch, frames // 2, width) and each row's length."""
        x, lengths = self._convolve(features, frame_lens), frame_lens // 2
        return self.transform(x, key_mask(lengths, x.shape[1])), lengths

    def convolve_full_window(self, audio: Tensor) -> Tensor:
        """(batch, samples) -> what `forward` would `transform` for the full window, at less cost.

        The convolutions give every position of the padding the same value, except the last.
        """
        self._require_fit(audio.shape[1])
        size = round_up(audio.shape[1] + _REACH, _SIZE_STEP)
        features = self.features(F.pad(audio, (0, min(size, self.max_samples) - audio.shape[1])))
        x = self._convolve(features, torch.full((len(audio),), features.shape[-1], device=audio.device))
        padding = x[:, -2:-1].expand(-1, self.config.max_positions - x.shape[1], -1)
        return torch.cat([x[:, :-1], padding, x[:, -1:]], dim=1)
