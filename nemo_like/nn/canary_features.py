"""NeMo's log-mel features: pre-emphasised, and normalised for each clip and bin."""

import torch
from torch import Tensor, nn

from nemo_like.nn.layers import length_mask


class CanaryFeatures(nn.Module):
    mel_filters: Tensor
    window: Tensor

    def __init__(self, num_mels: int, fft_size: int, window_size: int, hop: int, preemphasis: float) -> None:
        super().__init__()
        self.fft_size, self.hop, self.preemphasis = fft_size, hop, preemphasis
        self.register_buffer("mel_filters", torch.empty(num_mels, fft_size // 2 + 1))
        self.register_buffer("window", torch.empty(window_size))

    def forward(self, audio: Tensor, audio_lens: Tensor) -> tuple[Tensor, Tensor]:
        """(batch, samples) -> (batch, mels, samples // hop + 1), zero past each row's frames, and those."""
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
