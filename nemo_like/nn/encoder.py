"""The base class of audio encoders: all that the rest of the library knows about one."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn


class Encoder(nn.Module):
    """Turns audio into the frames that the decoder attends to.

    Subclass it with `extract` and `forward`, and pass the constructor's keywords on to this one. They are
    saved with the model, so they must be plain values. A new model also passes `output_width`.
    """

    # The longest clip that it takes, at 16 kHz.
    max_samples = 40 * 16_000
    # How a clip may be padded. `fit` follows its length, and `full` is a fixed size that the encoder was
    # trained on.
    windows: ClassVar[tuple[str, ...]] = ("fit",)
    # Whether the state dict holds every tensor, so that loading can skip their random initialisation.
    is_all_state: ClassVar[bool] = False
    # The audio that each output frame stands for. Only an encoder with a sparse window needs it.
    samples_per_frame: ClassVar[int]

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

    @property
    def has_sparse_window(self) -> bool:
        """Whether it has the two methods below, which skip most of the full window's silence.

        Both also return the log of how many positions each one that is left stands for.
        """
        return False

    def forward_sampled(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """For training: a fitted window's features -> (batch, kept, output_width) and (kept,)."""
        raise NotImplementedError

    def forward_thinned(self, clips: Iterable[Tensor], stride: int) -> Sequence[tuple[Tensor, Tensor]]:
        """For decoding: each clip (samples,) -> (kept, output_width) and (kept,).

        One silent position in `stride` is kept.
        """
        raise NotImplementedError
