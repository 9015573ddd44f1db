"""The FastConformer encoder (Rekesh et al., 2023), which Canary and Cohere Transcribe use.

Log-mel features are subsampled by strided convolutions, and then pass through Conformer layers. The numbers
are NeMo's, also where padding affects them.
"""

import math
from dataclasses import asdict, dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_like.nn.attention import FeedForward, length_mask, merge_heads, sinusoids, split_heads
from nemo_like.nn.encoder import Encoder

# A processor subsamples a batch in groups whose largest tensor has this many elements (32 MB). For a whole
# batch of long clips, that tensor would take gigabytes.
_ELEMENTS_AT_ONCE = 2**23


@dataclass(frozen=True)
class FastConformerConfig:
    """The sizes of a FastConformer and the settings of its features, which are saved with a model."""

    width: int
    num_heads: int
    num_layers: int
    inner_width: int
    output_width: int
    # Whether a linear layer ends the encoder even if the two widths are equal.
    always_project: bool = False
    subsampling_factor: int = 8
    subsampling_channels: int = 256
    kernel_size: int = 9
    scale_input: bool = False
    linear_bias: bool = True
    conv_bias: bool = True
    dropout: float = 0.1
    attention_dropout: float = 0.1
    num_mels: int = 128
    fft_size: int = 512
    window_size: int = 400
    hop: int = 160
    preemphasis: float = 0.97
    dither: float = 0.0
    # Cohere Transcribe dithers at inference too, seeded by the clip's length.
    always_dither: bool = False
    pad_frames_to: int = 1


class CanaryFeatures(nn.Module):
    """NeMo's log-mel features: pre-emphasised, and normalised for each clip and bin."""

    mel_filters: Tensor
    window: Tensor

    def __init__(self, num_mels: int, fft_size: int, window_size: int, hop: int, preemphasis: float) -> None:
        super().__init__()
        self.fft_size, self.hop, self.preemphasis = fft_size, hop, preemphasis
        self.register_buffer("mel_filters", torch.empty(num_mels, fft_size // 2 + 1))
        self.register_buffer("window", torch.empty(window_size))

    def forward(self, audio: Tensor, audio_lens: Tensor) -> tuple[Tensor, Tensor]:
        """(batch, samples) -> (batch, mels, samples // hop + 1), padded with zeros, and each row's frames."""
        with torch.autocast(audio.device.type, enabled=False):
            audio = audio.float()
            audio = torch.cat([audio[:, :1], audio[:, 1:] - self.preemphasis * audio[:, :-1]], dim=1)
            spectrum = torch.stft(
                audio * length_mask(audio_lens, audio.shape[1]),
                self.fft_size,
                self.hop,
                len(self.window),
                self.window.float(),
                pad_mode="constant",
                return_complex=True,
            )
            power = spectrum.real.square() + spectrum.imag.square()
            log_mel = (self.mel_filters.float() @ power + 2.0**-24).log()

            frame_lens = (audio_lens // self.hop).clamp(min=1)
            valid, count = length_mask(frame_lens, log_mel.shape[-1])[:, None], frame_lens[:, None, None]
            centred = (log_mel - (log_mel * valid).sum(-1, keepdim=True) / count) * valid
            deviation = (centred.square().sum(-1, keepdim=True) / (count - 1).clamp(min=1)).sqrt()
            return centred / (deviation + 1e-5), frame_lens


class Subsampling(nn.Module):
    """Strided convolutions, each of which halves time and the mel bins, and then a linear layer."""

    def __init__(self, num_mels: int, factor: int, channels: int, width: int) -> None:
        super().__init__()
        num_more = factor.bit_length() - 2
        self.first = nn.Conv2d(1, channels, 3, stride=2, padding=1)
        self.depthwise = nn.ModuleList(
            nn.Conv2d(channels, channels, 3, stride=2, padding=1, groups=channels) for _ in range(num_more)
        )
        self.pointwise = nn.ModuleList(nn.Conv2d(channels, channels, 1) for _ in range(num_more))
        self.out = nn.Linear(channels * math.ceil(num_mels / factor), width)

    def initialize(self) -> None:
        """He et al.'s scale. With torch's own, the biases drown the audio, and a new model stalls."""
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(
                    layer.weight, nonlinearity="linear" if layer in self.depthwise else "relu"
                )
                assert layer.bias is not None
                nn.init.zeros_(layer.bias)

    def _convolve(self, features: Tensor, lengths: Tensor) -> Tensor:
        """(batch, mels, frames) -> (batch, frames / factor, channels * mels / factor)."""
        # An image (batch, 1, frames, mels) with its channel last in memory, in which convolutions are faster.
        x = self.first(features.mT[..., None].contiguous().permute(0, 3, 1, 2)).relu_()
        for depthwise, pointwise in zip(self.depthwise, self.pointwise, strict=True):
            lengths = (lengths + 1) // 2
            x = x * length_mask(lengths, x.shape[2])[:, None, :, None].to(x.dtype)
            x = pointwise(depthwise(x)).relu_()
        return x.transpose(1, 2).flatten(2)

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """(batch, mels, frames) -> (batch, frames / factor, width) and each row's length."""
        if features.is_cpu and not torch.compiler.is_compiling():
            size = max(1, 4 * _ELEMENTS_AT_ONCE // (features[0].numel() * self.first.out_channels))
            x = torch.cat(list(map(self._convolve, features.split(size), lengths.split(size))))
        else:
            x = self._convolve(features, lengths)
        factor = 2 ** (len(self.depthwise) + 1)
        return self.out(x), (lengths + factor - 1) // factor


class RelativeAttention(nn.Module):
    """Transformer-XL's self-attention, whose score has a term for content and a term for distance."""

    def __init__(self, config: FastConformerConfig) -> None:
        super().__init__()
        width, self.num_heads = config.width, config.num_heads
        self.scale = (width // self.num_heads) ** -0.5
        self.query, self.key, self.value, self.out = (
            nn.Linear(width, width, bias=config.linear_bias) for _ in range(4)
        )
        self.distance = nn.Linear(width, width, bias=False)
        self.content_bias = nn.Parameter(torch.zeros(self.num_heads, width // self.num_heads))
        self.distance_bias = nn.Parameter(torch.zeros(self.num_heads, width // self.num_heads))
        self.dropout = nn.Dropout(config.attention_dropout)

    def _biased(self, queries: Tensor, bias: Tensor) -> Tensor:
        """`(queries + bias) * scale`, on (..., width)."""
        return torch.add(bias.flatten() * self.scale, queries, alpha=self.scale)

    def _distance_scores(self, queries: Tensor, distances: Tensor) -> Tensor:
        """queries: (batch, time, width). distances: (2 * time, width) -> (batch, heads, time, time)."""
        time = queries.shape[1]
        # All rows share the distances, so each head has one product for the whole batch.
        queries = split_heads(self._biased(queries.flatten(0, 1), self.distance_bias), self.num_heads)
        scores = queries @ split_heads(distances, self.num_heads).mT
        # Rereading the rows one element shorter slides row i so that column j holds distance i - j.
        scores = scores.unflatten(1, (-1, time)).flatten(2)[..., time - 1 : -1].transpose(0, 1)
        return scores.unflatten(2, (time, 2 * time - 1))[..., :time]

    def forward(self, x: Tensor, distances: Tensor, valid: Tensor) -> Tensor:
        """x: (batch, time, width). valid: (batch, time). distances: (2 * time, width), time - 1 to -time."""
        projected = self.query(x), self.key(x), self.value(x), self.distance(distances)
        if projected[0].dtype != torch.float16:
            return self.out(self._attend(valid, *projected))
        # The scores can overflow fp16, so NeMo keeps them out of it too.
        with torch.autocast(x.device.type, enabled=False):
            mixed = self._attend(valid, *(part.float() for part in projected))
        return self.out(mixed.half())

    def _attend(
        self, valid: Tensor, queries: Tensor, keys: Tensor, values: Tensor, distances: Tensor
    ) -> Tensor:
        scores = self._distance_scores(queries, distances)
        padding = scores.new_zeros(valid.shape).masked_fill(~valid, -torch.inf)[:, None, None]
        queries = self._biased(queries, self.content_bias).to(keys.dtype)
        queries, keys, values = (split_heads(part, self.num_heads) for part in (queries, keys, values))
        if self.training and queries.is_cpu:  # No fused kernel there trains a bias.
            weights = (queries @ keys.mT).add_(scores).add_(padding).softmax(dim=-1)
            mixed = self.dropout(weights) @ values
        else:
            p = self.dropout.p if self.training else 0.0
            mixed = F.scaled_dot_product_attention(queries, keys, values, scores + padding, p, scale=1.0)
        return merge_heads(mixed)


class Convolution(nn.Module):
    """The Conformer's convolution module: a gate, a depthwise convolution over time, and batch norm."""

    def __init__(self, config: FastConformerConfig) -> None:
        super().__init__()
        width, bias = config.width, config.conv_bias
        self.gate = nn.Conv1d(width, 2 * width, 1, bias=bias)
        self.depthwise = nn.Conv1d(
            width, width, config.kernel_size, padding=config.kernel_size // 2, groups=width, bias=bias
        )
        self.batch_norm = nn.BatchNorm1d(width)
        self.out = nn.Conv1d(width, width, 1, bias=bias)

    def forward(self, x: Tensor, valid: Tensor) -> Tensor:
        """x: (batch, time, width). valid: (batch, time)."""
        # The layers keep the checkpoints' shapes, but are applied with the channels last, which is faster.
        x = F.glu(F.linear(x, self.gate.weight.squeeze(2), self.gate.bias))
        x = x * valid[..., None].to(x.dtype)
        weight, padding = self.depthwise.weight[..., None], (self.depthwise.kernel_size[0] // 2, 0)
        image = F.conv2d(
            x[:, :, None].permute(0, 3, 1, 2), weight, self.depthwise.bias, 1, padding, 1, len(weight)
        )
        # Batch norm counts the padding, as NeMo's does.
        frames = self.batch_norm(image.permute(0, 2, 3, 1).flatten(0, 2)).view(x.shape)
        return F.linear(F.silu(frames), self.out.weight.squeeze(2), self.out.bias)


class ConformerLayer(nn.Module):
    """Self-attention and a convolution, between two halves of a feed-forward step."""

    def __init__(self, config: FastConformerConfig) -> None:
        super().__init__()
        self.feed_forward1, self.feed_forward2 = (
            FeedForward(config.width, config.inner_width, "silu", config.dropout, bias=config.linear_bias)
            for _ in range(2)
        )
        self.attention = RelativeAttention(config)
        self.convolution = Convolution(config)
        self.feed_forward1_norm = nn.LayerNorm(config.width)
        self.attention_norm = nn.LayerNorm(config.width)
        self.convolution_norm = nn.LayerNorm(config.width)
        self.feed_forward2_norm = nn.LayerNorm(config.width)
        self.out_norm = nn.LayerNorm(config.width)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, distances: Tensor, valid: Tensor) -> Tensor:
        x = x + 0.5 * self.dropout(self.feed_forward1(self.feed_forward1_norm(x)))
        x = x + self.dropout(self.attention(self.attention_norm(x), distances, valid))
        x = x + self.dropout(self.convolution(self.convolution_norm(x), valid))
        x = x + 0.5 * self.dropout(self.feed_forward2(self.feed_forward2_norm(x)))
        return self.out_norm(x)


class FastConformer(Encoder):
    """Canary's encoder, which gives a frame for each 80 ms by default. It takes clips as long as they are."""

    is_all_state = True

    def __init__(self, **settings: Any) -> None:
        config = FastConformerConfig(**settings)
        super().__init__(**asdict(config))
        if config.width % config.num_heads or config.width % 2 or not config.kernel_size % 2:
            raise ValueError("width must be even and a multiple of num_heads, and kernel_size odd")
        if config.subsampling_factor < 2 or config.subsampling_factor.bit_count() != 1:
            raise ValueError("subsampling_factor must be a power of two")
        self.config = config
        self.features = CanaryFeatures(
            config.num_mels, config.fft_size, config.window_size, config.hop, config.preemphasis
        )
        self.subsampling = Subsampling(
            config.num_mels, config.subsampling_factor, config.subsampling_channels, config.width
        )
        self.dropout = nn.Dropout(config.dropout)
        self.layers = nn.ModuleList(ConformerLayer(config) for _ in range(config.num_layers))
        projects = config.always_project or config.width != config.output_width
        self.projection = nn.Linear(config.width, config.output_width) if projects else nn.Identity()

    def _padded_frames(self, num_samples: int) -> int:
        """NeMo's tensor width, which its batch norm and its token limit both count."""
        multiple = self.config.pad_frames_to
        return math.ceil((num_samples // self.config.hop + 1) / multiple) * multiple

    def num_outputs(self, num_samples: int) -> int:
        return math.ceil(self._padded_frames(num_samples) / self.config.subsampling_factor)

    def _dithered(self, audio: Tensor, audio_lens: Tensor) -> Tensor:
        if self.training and self.config.dither:
            return audio + self.config.dither * torch.randn_like(audio)
        if not self.config.always_dither:
            return audio
        noise = torch.zeros_like(audio)
        for row, length in enumerate(audio_lens.tolist()):
            noise[row, :length] = torch.randn(length, generator=torch.Generator().manual_seed(length))
        return audio + self.config.dither * noise

    def extract(self, audio: Tensor, audio_lens: Tensor, window: str) -> tuple[Tensor, Tensor]:
        features, frame_lens = self.features(self._dithered(audio, audio_lens), audio_lens)
        # Batch norm cannot train on a single frame.
        size = max(self._padded_frames(audio.shape[1]), self.config.subsampling_factor + 1)
        return F.pad(features, (0, size - features.shape[-1])), frame_lens

    def forward(self, features: Tensor, frame_lens: Tensor) -> tuple[Tensor, Tensor]:
        x, lengths = self.subsampling(features.to(self.subsampling.out.weight.dtype), frame_lens)
        # Multiplied even by one: a view as input would give the first layer a compiled graph of its own.
        x = x * (math.sqrt(self.config.width) if self.config.scale_input else 1.0)
        x = self.dropout(x)
        time = x.shape[1]
        distances = sinusoids(torch.arange(time - 1, -time - 1, -1, device=x.device), x.shape[2]).to(x.dtype)
        valid = length_mask(lengths, time)
        for layer in self.layers:
            x = layer(x, distances, valid)
        return self.projection(x), lengths
