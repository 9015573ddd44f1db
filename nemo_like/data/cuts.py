"""Rows, and how to read and change the Lhotse cuts that they hold.

A mixed cut keeps its fields, text and audio in other places than a plain one, and these functions take both.
A cut's *slots* are the fields that go into its prompt, such as its language and its task.
"""

import copy
import dataclasses
import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from lhotse import AudioSource, SupervisionSegment
from lhotse.cut import Cut, MixedCut

from nemo_like.errors import InputError
from nemo_like.text.prompt import Slots, asks_translation
from nemo_like.text.words import with_leading_space

# Custom fields of our own. This one is the place of the cut's row.
WHERE_FIELD = "nemo_like_where"
# Marks a cut whose language a model detected, which has no say in how its text is scored.
DETECTED_FIELD = "nemo_like_detected"
_STYLED_FIELD = "nemo_like_styled"
# The fields of a row that a teacher labelled: what it wrote, how sure it was, and any reason not to use it.
TEACHER_TEXT, CONFIDENCE, DROPPED = "teacher_text", "confidence", "dropped"
TOKEN_FIELDS = ("input_ids", "context_ids", "answer_ids")
_MIXED_CUT_FIELDS = {field.name for field in dataclasses.fields(MixedCut)}
_MEMBER = re.compile(r"(.+)#bytes=(\d+)\+(\d+)", re.DOTALL)


@dataclass(frozen=True)
class Row:
    """One entry of a source: its cut, or the reason why it has none.

    A source first lists its rows as *records*, which have no cut yet, and then resolves each one.
    """

    # The file and row, as messages name them.
    where: str
    # The row as the user wrote it, which a result repeats.
    fields: dict[str, Any] = field(default_factory=dict)
    cut: Cut | None = None
    problem: str | None = None
    # The row as a manifest in any other folder would need it: with absolute paths. Empty if it is in memory.
    portable: dict[str, Any] = field(default_factory=dict)
    # The file that holds its audio, or should.
    audio_path: str | None = None
    # What a record holds beside its fields, for its source to resolve it with, such as the audio's bytes.
    payload: Any = field(default=None, repr=False)
    # The `kind` of the error that `problem` tells of, if it has one.
    problem_kind: str | None = None

    def with_problem(self, error: InputError) -> "Row":
        """The same row with no cut, for the reason that `error` gives."""
        return Row(
            self.where, self.fields, problem=str(error), audio_path=self.audio_path, problem_kind=error.kind
        )


def leaves(cut: Cut) -> Iterator[Cut]:
    """The cuts that a mixed cut is made of, at any depth. Any other cut is its own only leaf."""
    if isinstance(cut, MixedCut):
        for track in cut.tracks:
            yield from leaves(track.cut)
    else:
        yield cut


def custom_fields(cut: Cut) -> dict[str, Any]:
    if not isinstance(cut, MixedCut):
        return dict(cut.custom or {})
    fields: dict[str, Any] = {}
    # The first track wins: later ones are usually noise, whose language is not the speech's.
    for track in reversed(cut.tracks):
        fields |= custom_fields(track.cut)
    # A field set on the mixed cut itself is an ordinary attribute.
    own = {name: value for name, value in vars(cut).items() if name not in _MIXED_CUT_FIELDS}
    return fields | (own.pop("custom", None) or {}) | own


def with_fields(cut: Cut, **fields: Any) -> Cut:
    """A copy of the cut, with these custom fields added."""
    # Not Lhotse's fastcopy, which fails on a mixed cut that has attributes of its own.
    changed = copy.copy(cut)
    if isinstance(cut, MixedCut):
        vars(changed).update(fields)
    else:
        changed.custom = custom_fields(cut) | fields
    return changed


def where_is(cut: Cut) -> str:
    """The file and row that the cut came from, as messages name them."""
    return custom_fields(cut).get(WHERE_FIELD) or f"cut {cut.id}"


def is_tokenized(cut: Cut) -> bool:
    """Whether the cut brings its own token ids, which then stand for its prompt and its text."""
    fields = custom_fields(cut)
    return all(fields.get(name) is not None for name in TOKEN_FIELDS)


def is_cut(fields: dict[str, Any]) -> bool:
    """Whether a manifest's row is a Lhotse cut."""
    return fields.get("type") in ("MonoCut", "MultiCut", "MixedCut", "PaddingCut", "Cut")


def in_time_order(cut: Cut) -> list[SupervisionSegment]:
    return sorted(cut.supervisions, key=lambda supervision: supervision.start)


def composed(text: str) -> str:
    """The text in NFC. macOS and some tools store é as two characters, and others as one."""
    return unicodedata.normalize("NFC", text)


def text_of(cut: Cut) -> str | None:
    """The cut's transcript. None when it has none, which is not the same as an empty one."""
    texts = [supervision.text for supervision in in_time_order(cut) if supervision.text is not None]
    return "".join(with_leading_space(composed(text).strip()) for text in texts).strip() if texts else None


def text_origin(cut: Cut) -> Literal["own", "label", "dropped", "mended"]:
    """Whether its text is the user's, a teacher's label, one not to be used, or one that was corrected."""
    if not cut.supervisions:
        return "own"
    first = in_time_order(cut)[0]
    fields = custom_fields(cut) | (first.custom or {})
    if _is_blank(fields.get(TEACHER_TEXT)):
        return "own"
    if composed(str(fields[TEACHER_TEXT])).split() != composed(first.text or "").split():
        return "mended"
    return "dropped" if fields.get(DROPPED) else "label"


def is_from_teacher(cut: Cut) -> bool:
    return text_origin(cut) != "own"


def without_text(cut: Cut) -> Cut:
    """A copy with no supervisions. A mixed cut also loses its own fields, on which Lhotse would fail."""
    if isinstance(cut, MixedCut):
        cut = MixedCut(**{name: getattr(cut, name) for name in _MIXED_CUT_FIELDS})
    return cut.drop_supervisions()


def with_styled_texts(cut: Cut, texts: list[str] | None) -> Cut:
    """Gives the cut texts to train on. It is still scored against its supervisions' own."""
    return cut if texts is None else with_fields(cut, **{_STYLED_FIELD: texts})


def training_texts(cut: Cut) -> list[str]:
    """The text to train on for each supervision, in time order."""
    return custom_fields(cut).get(_STYLED_FIELD) or [composed(s.text or "") for s in in_time_order(cut)]


def slots_of(cut: Cut, overrides: Slots | None = None) -> Slots:
    """The cut's prompt fields. The `overrides` that are not None outrank them."""
    given = {name: value for name, value in (overrides or {}).items() if value is not None}
    supervisions = in_time_order(cut)
    fields = ((supervisions[0].custom or {}) if supervisions else {}) | custom_fields(cut)
    slots = {name: value for name, value in fields.items() if not _is_blank(value)}
    spoken = [slots.get(name) for name in ("source_lang", "lang", "language")]
    spoken += [supervision.language for supervision in supervisions]
    source = next((code for code in spoken if not _is_blank(code)), None)
    target = slots.get("target_lang")
    task = slots.get("task", slots.get("taskname"))
    # A row's task and target say the same thing, so an override of either one displaces both.
    if "target_lang" in given:
        task = None
    if "task" in given and not asks_translation(given["task"]):
        target = None
    if str(target).lower() == str(source).lower() and given.keys() & {"source_lang", "task"}:
        target = None  # It only repeats the row's language, so it follows the overrides.
        if source is not None and task is None and not given.keys() & {"target_lang", "task"}:
            task = "transcribe"  # The row did ask for that, whatever task the model was saved with.
    return slots | {"source_lang": source, "target_lang": target, "task": task} | given


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def with_slots(row: Row, fields: Mapping[str, Any]) -> Row:
    """Sets slots over the row's own. The language may be `source_lang`, `lang` or `language`.

    A value of None sets nothing.
    """
    spellings = {"lang": "source_lang", "language": "source_lang", "taskname": "task"}
    given = {spellings.get(name, name): value for name, value in fields.items() if value is not None}
    if row.cut is None or not given:
        return row
    if given.keys() & {"source_lang", "target_lang", "task"}:
        # What the new values displace is left blank.
        before, after = slots_of(row.cut), slots_of(row.cut, given)
        given["target_lang"] = after["target_lang"] or ""
        if before["task"] is not None and after["task"] is None:
            given |= {"task": "", "taskname": ""}
    # A saved split must name the language too, or `evaluate` would detect one.
    portable = _in_portable(row.portable, given)
    return dataclasses.replace(row, cut=with_fields(row.cut, **given), portable=portable)


def _in_portable(portable: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    if not is_cut(portable):
        return portable | fields if portable else portable
    if "tracks" in portable:
        # A mixed cut has no fields of its own, and its first track's win.
        first, *others = portable["tracks"]
        inner = {"type": first.get("type", "MonoCut")} | first["cut"]
        return portable | {"tracks": [first | {"cut": _in_portable(inner, fields)}, *others]}
    return portable | {"custom": (portable.get("custom") or {}) | fields}


def audio_sources(cut: Cut) -> list[AudioSource]:
    recordings = (getattr(leaf, "recording", None) for leaf in leaves(cut))
    return [source for recording in recordings if recording is not None for source in recording.sources]


def without_audio_in_memory(cut: Cut) -> Cut:
    if not isinstance(cut, MixedCut):
        return cut.drop_in_memory_data()
    light = copy.copy(cut)
    light.tracks = [
        dataclasses.replace(track, cut=without_audio_in_memory(track.cut)) for track in cut.tracks
    ]
    return light


def audio_files(row: Row) -> list[str]:
    """The files that hold the row's audio, or should."""
    if row.cut is None:
        return [row.audio_path] if row.audio_path else []
    return [file_of(str(source.source)) for source in audio_sources(row.cut) if source.type == "file"]


def member_source(path: Path, offset: int, size: int) -> str:
    """Names a stretch of bytes in a file, such as a tar's member, as a Lhotse audio source can."""
    return f"{path}#bytes={offset}+{size}"


def split_source(source: str) -> tuple[Path, tuple[int, int] | None]:
    """The file, and the offset and size of the member if `source` names one."""
    match = _MEMBER.fullmatch(source)
    return (Path(source), None) if match is None else (Path(match[1]), (int(match[2]), int(match[3])))


def file_of(source: str) -> str:
    """The file that an audio source lies in."""
    return str(split_source(source)[0]) if "#bytes=" in source else source
