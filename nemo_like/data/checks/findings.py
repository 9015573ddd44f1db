"""The kinds of fault. An error makes a row unfit for training, and a warning is worth a look."""

from dataclasses import dataclass

from nemo_like.data.cuts import Row

ERRORS = (
    *("bad_row", "missing_audio", "empty_audio", "unreadable_audio", "cut_off_audio", "silent_audio"),
    *("past_end", "missing_text", "too_much_text", "too_long", "unknown_language", "command"),
    "cut_off_speech",
)
_WARNINGS = (
    *("short_duration", "long_duration", "clipping", "empty_text", "untimed_text", "duplicate"),
    *("mixed_casing", "unicode_form", "rare_character", "unknown_character", "no_language", "poor_fit"),
    *("shared_audio", "shared_speaker", "shared_sentence", "no_style"),
)
KINDS = dict.fromkeys(ERRORS, "error") | dict.fromkeys(_WARNINGS, "warning")
# A kind and a message.
Fault = tuple[str, str]


@dataclass(frozen=True)
class Finding:
    where: str
    audio_filepath: str | None
    severity: str
    kind: str
    message: str


def audio_name(row: Row) -> str | None:
    """As the row writes it, if it does."""
    written = row.fields.get("audio_filepath")
    return written if isinstance(written, str) else row.audio_path


def finding(row: Row, kind: str, message: str) -> Finding:
    return Finding(row.where, audio_name(row), KINDS[kind], kind, message)
