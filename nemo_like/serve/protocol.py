"""OpenAI's audio API: what the fields of a request ask for, and the shapes of the answers.

A field that is not known here is ignored, since clients that were written for other servers send their own.
"""

import math
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from statistics import fmean
from typing import Any, BinaryIO

from starlette.datastructures import FormData, UploadFile
from starlette.responses import JSONResponse, Response

from nemo_like.data.screening import require_decodable
from nemo_like.errors import InputError
from nemo_like.files import to_json
from nemo_like.inference.decode import WindowDecoder
from nemo_like.inference.options import context_length, requested_slots
from nemo_like.inference.results import Transcript
from nemo_like.model import Model
from nemo_like.serve.limits import ApiError
from nemo_like.text.languages import language_name, resolve_language
from nemo_like.text.metrics import split_terms
from nemo_like.text.prompt import Slots
from nemo_like.text.segments import Segment
from nemo_like.text.subtitles import subtitle_lines
from nemo_like.text.words import with_leading_space

_FORMATS = ("json", "text", "srt", "vtt", "verbose_json")
_YES, _NO = ("true", "1"), ("false", "0")
# More than any model reads of a prompt.
_MAX_PROMPT_CHARS = 5_000
# A confidence is rounded to three places.
_MIN_CONFIDENCE = 0.0005


@dataclass(frozen=True)
class AudioRequest:
    """A request to transcribe or translate, checked against the model."""

    file: BinaryIO
    decoder: WindowDecoder
    slots: Slots
    is_translation: bool
    format: str
    is_streamed: bool
    allows_damage: bool


class _Fields:
    """A form's text fields. Clients send a list as `name[]` or as `name`, and an empty field for none."""

    def __init__(self, form: FormData) -> None:
        self._form = form

    def all(self, name: str) -> list[str]:
        values = [*self._form.getlist(name), *self._form.getlist(f"{name}[]")]
        if any(isinstance(value, UploadFile) for value in values):
            raise _invalid(name, f"{name} must be text, and not a file.")
        return [text for value in values if (text := str(value).strip())]

    def one(self, name: str) -> str | None:
        return next(reversed(self.all(name)), None)

    def choices(self, name: str, allowed: Sequence[str]) -> list[str]:
        values = [value.lower() for value in self.all(name)]
        if wrong := [value for value in values if value not in allowed]:
            raise _invalid(name, f"{name} cannot be {wrong[0][:40]!r}. Choose from: {', '.join(allowed)}.")
        return values

    def is_true(self, name: str) -> bool:
        return any(value in _YES for value in self.choices(name, (*_YES, *_NO)))


def _invalid(field: str, message: str) -> ApiError:
    return ApiError(400, message, "invalid_value", field)


def missing_file() -> ApiError:
    message = "Send the audio itself, as the field `file` of a multipart form. No URL or path is opened."
    return ApiError(400, message, "missing_required_parameter", "file")


@contextmanager
def _blaming(field: str) -> Iterator[None]:
    """The library's messages name flags, which here are the fields of the same names."""
    try:
        yield
    except InputError as error:
        raise _invalid(field, re.sub(r"--(?=[a-z])", "", str(error))) from None


def read_request(
    form: FormData, decoder: WindowDecoder, slots: Slots, *, is_translation: bool
) -> AudioRequest:
    """`decoder` and `slots` are the server's own, for the fields that a request leaves out."""
    fields = _Fields(form)
    if not isinstance(file := form.get("file"), UploadFile):
        raise missing_file()
    format = ["json", *fields.choices("response_format", _FORMATS)][-1]
    has_words = "word" in fields.choices("timestamp_granularities", ("word", "segment"))
    if has_words and format in ("json", "text"):
        raise _invalid("timestamp_granularities", "The times of words need response_format=verbose_json.")
    if (is_streamed := fields.is_true("stream")) and format not in ("json", "text"):
        raise _invalid("stream", f"A stream has only text. Leave out stream, or response_format={format}.")
    _require_temperature(fields.one("temperature") or "0")

    # Subtitles are cut by the times of words.
    timestamps = {"json": None, "text": None, "verbose_json": "word" if has_words else "segment"}
    decoder = _decoder_for(fields, decoder.with_options(timestamps=timestamps.get(format, "word")))
    slots = _slots_for(fields, decoder, slots, is_translation)
    allows_damage = fields.is_true("allow_damage")
    return AudioRequest(file.file, decoder, slots, is_translation, format, is_streamed, allows_damage)


def _require_temperature(text: str) -> None:
    """Clients send one as a matter of course. Nothing is sampled, so it changes nothing."""
    with suppress(ValueError):
        if 0 <= float(text) <= 1:
            return
    raise _invalid("temperature", "temperature must be a number from 0 to 1.")


def _decoder_for(fields: _Fields, decoder: WindowDecoder) -> WindowDecoder:
    if terms := split_terms("\n".join([*fields.all("hotwords"), *fields.all("keywords")])):
        with _blaming("hotwords"):
            decoder = decoder.with_options(hotwords=tuple(dict.fromkeys([*decoder.options.hotwords, *terms])))
    if prompt := fields.one("prompt"):
        with _blaming("prompt"):
            decoder = decoder.with_options(prompt=_end_that_fits(decoder.model, prompt))
    if channel := fields.one("channel"):
        with _blaming("channel"):
            decoder = decoder.with_options(
                channel=int(channel) if re.fullmatch("[0-9]{1,3}", channel) else channel
            )
    return decoder


def _end_that_fits(model: Model, prompt: str) -> str:
    """Clients send all the text so far, and count on the server to read only the end of it."""
    prompt = prompt[-_MAX_PROMPT_CHARS:]
    while context_length(model, prompt) >= model.max_tokens // 2:
        prompt = prompt[len(prompt) // 20 + 1 :]
    return prompt


def _slots_for(fields: _Fields, decoder: WindowDecoder, defaults: Slots, is_translation: bool) -> Slots:
    model, slots = decoder.model, {**defaults, "target_lang": None}
    # Of several possible languages, the one that is spoken is detected.
    possible = fields.all("language")[-1:] or fields.all("languages")
    if len(possible) > 1 or "auto" in map(str.lower, possible):
        slots["source_lang"] = None
    elif possible:
        with _blaming("language"):
            slots["source_lang"] = resolve_language(possible[0], model.prompt.languages, "language")
    if is_translation:
        with _blaming("target_language"):
            target = fields.one("target_language") or defaults["target_lang"] or "en"
            slots["target_lang"] = resolve_language(target, model.prompt.languages, "target_language")
    with _blaming("language"):
        slots = dict(requested_slots(model, None, None, slots))
        if model.prompt.language_probe is None and model.prompt.resolve(slots)["source_lang"] is None:
            known = " ".join(sorted(model.prompt.languages))
            raise InputError(f"This model cannot detect the language. Send language, as one of: {known}.")
    with _blaming("prompt"):
        require_decodable(model, {**slots, **decoder.context_slots})
    return slots


# Answers


def response_to(request: AudioRequest, transcript: Transcript, seconds: float) -> Response:
    """`seconds` is the audio's duration."""
    segments = transcript.segments or ()
    if request.format == "text":
        return Response(f"{transcript.text}\n", media_type="text/plain")
    if request.format in ("srt", "vtt"):
        text = "".join(f"{line}\n" for line in subtitle_lines(segments, request.format))
        return Response(text, media_type="text/vtt" if request.format == "vtt" else "text/plain")
    content: dict[str, Any] = {"text": transcript.text, **_faults(transcript)}
    if request.format == "verbose_json":
        content = _verbose(request, transcript, seconds) | content
    if not request.is_translation:
        content["usage"] = {"type": "duration", "seconds": math.ceil(seconds)}
    return JSONResponse(content)


def _faults(transcript: Transcript) -> dict[str, Any]:
    """Fields of our own, which are there only if something is missing from the text."""
    return {
        name: value for name in ("truncated", "looped", "warning") if (value := getattr(transcript, name))
    }


def _verbose(request: AudioRequest, transcript: Transcript, seconds: float) -> dict[str, Any]:
    model, segments = request.decoder.model, transcript.segments or ()
    written = model.prompt.resolve({**request.slots, "source_lang": transcript.language})["target_lang"]
    content: dict[str, Any] = {
        "task": "translate" if request.is_translation else "transcribe",
        "language": language_name(written if request.is_translation else transcript.language),
        "duration": round(seconds, 3),
        "segments": [
            {"id": number, **_segment(segment, model.tokenizer.encode(segment.text, written))}
            for number, segment in enumerate(segments)
        ],
    }
    if request.decoder.options.timestamps == "word":
        words = (
            {"word": word.word, "start": word.start, "end": word.end, **_channel(segment)}
            for segment in segments
            for word in segment.words
        )
        content["words"] = sorted(words, key=lambda word: word["start"])
    return content


def _segment(segment: Segment, tokens: list[int]) -> dict[str, Any]:
    text = segment.text.encode()
    return {
        "seek": round(100 * segment.start),
        "start": segment.start,
        "end": segment.end,
        # As OpenAI's do, the segments join to the text with nothing between them.
        "text": with_leading_space(segment.text),
        "tokens": tokens,
        "temperature": 0.0,
        "avg_logprob": fmean(math.log(max(word.confidence, _MIN_CONFIDENCE)) for word in segment.words),
        "compression_ratio": len(text) / len(zlib.compress(text)),
        # Clients drop a segment by this. A window that has no speech has been dropped already.
        "no_speech_prob": 0.0,
        **_channel(segment),
    }


def _channel(segment: Segment) -> dict[str, int]:
    return {} if segment.channel is None else {"channel": segment.channel}


def event_of(step: str | Transcript | ApiError) -> str:
    """The server-sent event for a piece of a stream's text, for its end, or for why it breaks off."""
    if isinstance(step, str):
        return f"data: {to_json({'type': 'transcript.text.delta', 'delta': step})}\n\n"
    if isinstance(step, ApiError):
        return f"data: {to_json({'type': 'error', **step.to_dict()})}\n\n"
    done = {"type": "transcript.text.done", "text": step.text, **_faults(step)}
    return f"data: {to_json(done)}\n\ndata: [DONE]\n\n"


def error_response(error: ApiError) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status)
    return JSONResponse(error.to_dict(), error.status, headers)
