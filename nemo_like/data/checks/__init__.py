"""What `check` can find without a model: in one row, and across rows."""

from nemo_like.data.checks.findings import KINDS, Finding
from nemo_like.data.checks.single import Examined, examine, require_usable

__all__ = ["KINDS", "Examined", "Finding", "examine", "require_usable"]
