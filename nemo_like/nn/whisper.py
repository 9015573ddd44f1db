"""Whisper's log-mel features and audio encoder (Radford et al., 2022).

The encoder takes the 30 s window that it was trained on, a window fitted to the clip, or the full one with
most of its silence left out (see `sparse_window`).
"""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_like.nn.attention import Attention, FeedForward, key_mask, length_mask, round_up
from nemo_like.nn.encoder import Encoder
from nemo_like.nn.sparse_window import PERIOD, sample_positions, thin_positions

FFT_SIZE = 400
HOP = 160
SAMPLES_PER_POSITION = 2 * HOP
# This much silence ends in two positions whose convolutions see nothing of the clip.
_REACH = 5 * SAMPLES_PER_POSITION
# Each new size costs the convolutions a new kernel.
_SIZE_STEP = 50 * SAMPLES_PER_POSITION


@dataclass(frozen=True)
class WhisperEncoderConfig:
    """The sizes of a Whisper encoder, which are saved with a model."""

    num_mels: int
    width: int
    num_heads: int
    num_layers: int
    inner_width: int
    max_positions: int = 1500
    # Silence after the clip in a fitted window, 20 ms a position: the decoder's cue that speech has ended.
    tail_positions: int = 25


class WhisperFeatures(nn.Module):
    """The log-mel spectrogram, floored 80 dB below each clip's peak. Its filters come with the weights."""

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
    """A pre-norm Transformer layer: self-attention, then a feed-forward layer."""

    def __init__(self, config: WhisperEncoderConfig) -> None:
        super().__init__()
        self.self_attention_norm = nn.LayerNorm(config.width)
        self.self_attention = Attention(config.width, config.num_heads)
        self.feed_forward_norm = nn.LayerNorm(config.width)
        self.feed_forward = FeedForward(config.width, config.inner_width)

    def forward(self, x: Tensor, mask: Tensor | None, kept: Tensor | None = None) -> Tensor:
        """x: (batch, time, width). With `kept` (kept,), only those positions are computed, from all keys."""
        queries, keys, values = self.self_attention.project_qkv(self.self_attention_norm(x))
        if kept is not None:
            x, queries = x[:, kept], queries[:, :, kept]
        x = x + self.self_attention(queries, keys, values, mask)
        return x + self.feed_forward(self.feed_forward_norm(x))


class WhisperEncoder(Encoder):
    """Two convolutions, which give a position for each 20 ms, and then Transformer layers."""

    windows = ("fit", "full")
    is_all_state = True
    samples_per_frame = SAMPLES_PER_POSITION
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

    def _check_length(self, num_samples: int) -> None:
        if num_samples > self.max_samples:
            raise ValueError(
                f"A clip is longer than the encoder's {self.max_samples} samples. Chunk it first."
            )

    def extract(self, audio: Tensor, audio_lens: Tensor, window: str) -> tuple[Tensor, Tensor]:
        self._check_length(int(audio_lens.max()))
        padded = self.padded_samples(audio_lens, window)
        return self.features(F.pad(audio, (0, int(padded.max()) - audio.shape[1]))), padded // HOP

    def _convolve(self, features: Tensor, frame_lens: Tensor) -> Tensor:
        """(batch, mels, frames) -> (batch, frames // 2, width)."""
        # Zeros past a row's end are what the convolutions would see if the row were alone.
        inside = length_mask(frame_lens, features.shape[-1])[:, None]
        x = F.gelu(self.conv1(features.to(self.conv1.weight.dtype) * inside))
        return F.gelu(self.conv2(x * inside)).transpose(1, 2).contiguous()

    def forward(self, features: Tensor, frame_lens: Tensor) -> tuple[Tensor, Tensor]:
        """(batch, mels, frames) -> (batch, frames // 2, width) and each row's length."""
        x, lengths = self._convolve(features, frame_lens), frame_lens // 2
        x, mask = x + self.positions[: x.shape[1]], key_mask(lengths, x.shape[1])
        for layer in self.layers:
            x = layer(x, mask)
        return self.norm(x), lengths

    @property
    def has_sparse_window(self) -> bool:
        # The methods below would pass over a subclass's own `forward`.
        return type(self) is WhisperEncoder

    def forward_sampled(self, features: Tensor) -> tuple[Tensor, Tensor]:
        x = F.gelu(self.conv1(features.to(self.conv1.weight.dtype)))
        x = F.gelu(self.conv2(x)).transpose(1, 2)
        clip_size, size = x.shape[1], len(self.positions)
        phase = int(torch.randint(PERIOD, ())) if self.training else 0
        kept, log_weights = (tensor.to(x.device) for tensor in sample_positions(clip_size, size, phase))
        # The fitted window's last position saw the convolutions' edge, and the one before it only silence.
        sources = torch.where(kept == size - 1, clip_size - 1, kept.clamp(max=clip_size - 2))
        x = x[:, sources] + self.positions[kept]
        log_weights = log_weights.to(x.dtype)
        for layer in self.layers:
            x = layer(x, log_weights.expand(len(x), 1, 1, -1))
        return self.norm(x), log_weights

    def forward_thinned(self, clips: Iterable[Tensor], stride: int) -> list[tuple[Tensor, Tensor]]:
        return [self._thinned_window(clip, stride) for clip in clips]

    def _thinned_window(self, clip: Tensor, stride: int) -> tuple[Tensor, Tensor]:
        """The convolutions give every position of the padding but the last one value, so most are copied.

        That saves whisper-tiny about a tenth of the time of a command on 61 clips.
        """
        self._check_length(len(clip))
        num_samples = min(round_up(len(clip) + _REACH, _SIZE_STEP), self.max_samples)
        features = self.features(F.pad(clip[None], (0, num_samples - len(clip))))
        x = self._convolve(features, torch.full((1,), features.shape[-1], device=clip.device))
        silence = x[:, -2:-1].expand(-1, len(self.positions) - x.shape[1], -1)
        x = torch.cat([x[:, :-1], silence, x[:, -1:]], dim=1) + self.positions
        clip_size = int(self.padded_samples(torch.tensor(len(clip)), "fit")) // SAMPLES_PER_POSITION
        kept, log_weights = thin_positions(clip_size, len(self.positions), stride)
        kept, log_weights = kept.to(x.device), log_weights.to(x.device)
        is_thinned = len(kept) < x.shape[1]
        for index, layer in enumerate(self.layers):
            if not is_thinned:
                x = layer(x, None)
            elif index == 0:  # It needs each position's neighbours, so it keeps the keys of all.
                x = layer(x, None, kept=kept)
            else:
                x = layer(x, log_weights.to(x.dtype)[None, None, None])
        return self.norm(x[0]), log_weights
