"""The closing figures of a job."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from nemo_like.logging import clock, counted

FORMAT_VERSION = 1
_NUM_IDS = 10


@dataclass
class Statistics:
    """The work of this run. Only the counts of rows include those that an earlier run finished."""

    num_rows: int = 0
    num_failed: int = 0
    num_resumed: int = 0
    num_ended_naturally: int = 0
    num_at_token_limit: int = 0
    num_looped: int = 0
    first_at_token_limit: list[str] = field(default_factory=list)
    num_batches: int = 0
    num_out_of_memory_retries: int = 0
    num_window_retries: int = 0
    # The times that the model ended its text while speech was left, which was then decoded.
    num_early_ends: int = 0
    final_batch_size: int = 0
    num_generated_tokens: int = 0
    # Of the inputs, of their windows, and of those with the padding that the encoder worked on.
    audio_seconds: float = 0.0
    real_input_seconds: float = 0.0
    padded_input_seconds: float = 0.0
    elapsed_seconds: float = 0.0

    def count_row(self, name: str, *, failed: bool, truncated: bool = False, looped: bool = False) -> None:
        self.num_rows += 1
        self.num_failed += failed
        self.num_ended_naturally += not failed and not truncated
        self.num_at_token_limit += truncated
        self.num_looped += looped
        if truncated and len(self.first_at_token_limit) < _NUM_IDS:
            self.first_at_token_limit.append(name)

    def pool(self, ranks: Sequence["Statistics"]) -> None:
        """Becomes the work of all ranks together."""
        for name in (item.name for item in fields(self) if item.name != "first_at_token_limit"):
            combine: Any = {"final_batch_size": min, "elapsed_seconds": max}.get(name, sum)
            setattr(self, name, combine([getattr(rank, name) for rank in ranks]))

    def to_dict(self) -> dict[str, Any]:
        figures = {name: round(v, 2) if isinstance(v, float) else v for name, v in asdict(self).items()}
        has_rate = self.audio_seconds and self.elapsed_seconds
        return {
            "format_version": FORMAT_VERSION,
            **figures,
            "real_time_factor": round(self.elapsed_seconds / self.audio_seconds, 5) if has_rate else None,
            "rtfx": round(self.audio_seconds / self.elapsed_seconds, 2) if has_rate else None,
        }


def describe(figures: dict[str, Any]) -> Iterator[str]:
    rows = [f"{figures['num_ended_naturally']:,} ended naturally"]
    if num_cut := figures["num_at_token_limit"]:
        more = ", ..." if num_cut > len(figures["first_at_token_limit"]) else ""
        rows.append(f"{num_cut:,} cut short ({', '.join(figures['first_at_token_limit'])}{more})")
    rows += [f"{figures[f'num_{kind}']:,} {kind}" for kind in ("looped", "failed") if figures[f"num_{kind}"]]
    yield f"{counted(figures['num_rows'], 'row')}: {', '.join(rows)}."
    if num_ends := figures["num_early_ends"]:
        yield f"The model ended its text early {counted(num_ends, 'time')}, and the rest was decoded."
    if figures["rtfx"]:
        yield (
            f"{clock(figures['audio_seconds'])} of audio in {clock(figures['elapsed_seconds'])}: "
            f"real-time factor {figures['real_time_factor']:.3g}. "
            f"{counted(figures['num_generated_tokens'], 'token')} generated."
        )
        yield (
            f"Batches: {figures['num_batches']:,}, final size {figures['final_batch_size']}, "
            f"out-of-memory retries {figures['num_out_of_memory_retries']}. "
            f"Input: {clock(figures['real_input_seconds'])} real, "
            f"{clock(figures['padded_input_seconds'])} padded."
        )
