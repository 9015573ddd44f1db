"""What the rest of the library needs from an audio encoder."""

from typing import Any, ClassVar

from torch import Tensor, nn


class Encoder(nn.Module):
    """Subclass it with `extract` and `forward`, and pass the constructor's keywords on to this one.

    They are saved with the model, so they must be plain values. A new model also passes `output_width`.
    """

    # The most that it hears at once, at 16 kHz.
    max_samples = 40 * 16_000
    # Only an encoder that was trained on a fixed window has a `full` one.
    windows: ClassVar[tuple[str, ...]] = ("fit",)
    # Whether the state dict holds every tensor, so that loading can skip their random initialisation.
    is_all_state: ClassVar[bool] = False

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self.settings = settings

    def extract(self, audio: Tensor, audio_lens: Tensor, window: str) -> tuple[Tensor, Tensor]:
        """Zero-padded audio (batch, samples) -> features (batch, bins, frames) and each row's frames."""
        raise NotImplementedError

    def forward(self, features: Tensor, frame_lens: Tensor) -> tuple[Tensor, Tensor]:
        """Features -> (batch, time, output_width) and each row's length."""
        raise NotImplementedError

    def padded_samples(self, audio_lens: Tensor, window: str) -> Tensor:
        """(batch,) -> (batch,): how many samples the encoder works on for each clip."""
        return audio_lens

    def num_outputs(self, num_samples: int) -> int | None:
        """The frames that a clip gives, where that should bound the length of its text."""
        return None
