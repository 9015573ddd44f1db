"""What one server accepts, and the error with which it refuses a request."""

from dataclasses import dataclass
from typing import Any

from nemo_like.errors import require_at_least


@dataclass(frozen=True)
class Limits:
    """The limits that flags of the same names set."""

    max_upload_mb: float = 100
    max_audio_seconds: float = 7_200
    # The requests that are being uploaded, waiting or being decoded.
    max_queue: int = 64

    def __post_init__(self) -> None:
        require_at_least("--max-upload-mb", self.max_upload_mb, 0.001)
        require_at_least("--max-audio-seconds", self.max_audio_seconds, 1)
        require_at_least("--max-queue", self.max_queue, 1)


class ApiError(Exception):
    """Ends a request with an HTTP status and OpenAI's error object. `param` is the field that is at fault."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def to_dict(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else usual
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}
