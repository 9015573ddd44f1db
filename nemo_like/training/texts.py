"""The training text, as tokenizers and their checks need it."""

import json
import random
from array import array
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lhotse.cut import Cut

from nemo_like.data.caching import cached_folder
from nemo_like.data.collection import Collection
from nemo_like.data.cuts import composed, in_time_order, slots_of, text_of
from nemo_like.data.parallel import map_in_order
from nemo_like.errors import InputError
from nemo_like.files import is_unicode, write_json
from nemo_like.progress import counted, is_first_process, warn
from nemo_like.text.canary_prompt import TIME_TOKEN
from nemo_like.text.languages import language_code
from nemo_like.text.protocols import asks_translation
from nemo_like.training.survey import Facts

_MAX_SAMPLE_LINES = 100_000
_MAX_REPEATS = 20
_NUM_CHARACTERS_SHOWN = 12


@dataclass(frozen=True)
class TextSample:
    # Those that are spoken or written.
    languages: list[str]
    lines: list[str]
    has_times: bool


def _languages(cut: Cut, default_language: str | None) -> tuple[str | None, str | None]:
    slots = slots_of(cut)
    source = language_code(slots["source_lang"] or default_language)
    target = language_code(slots["target_lang"]) or source
    with suppress(InputError):  # The screening reports an unknown task.
        target = "en" if slots["target_lang"] is None and asks_translation(slots["task"]) else target
    return source, target


def _texts(cut: Cut, default_language: str | None) -> dict[str, str]:
    """Under the language that each is written in. One that is only spoken has no text."""
    source, target = _languages(cut, default_language)
    if not source or not target:
        return {}
    supervisions, texts = in_time_order(cut), {source: "", target: text_of(cut) or ""}
    if source == target and len({supervision.language for supervision in supervisions}) > 1:
        texts = {source: ""}
        for supervision in supervisions:
            code = language_code(supervision.language) or target
            texts[code] = f"{texts.get(code, '')} {composed(supervision.text or '')}"
    return {
        code: " ".join(TIME_TOKEN.sub(" ", text).split()) * is_unicode(text) for code, text in texts.items()
    }


def balanced_sample(
    numbers: Mapping[str, Sequence[int]], characters: Mapping[str, set[str]], read: Callable[[int, str], str]
) -> list[str]:
    """About as many lines of each language, so that a large one does not take all the vocabulary."""
    written = sorted(language for language in numbers if numbers[language])
    quota = min(max(map(len, numbers.values()), default=0), _MAX_SAMPLE_LINES // max(1, len(written)))
    sample = []
    for language in written:
        own = numbers[language]
        drawn = [
            read(own[place], language)
            for place in random.Random(0).sample(range(len(own)), min(quota, len(own)))
        ]
        sample += (drawn * _MAX_REPEATS)[:quota]
        # A character that the sample misses would become <unk>.
        sample += sorted(characters[language] - {" "})
    return sample


def _take_sample(rows: Collection, default_language: str | None, only: str | None) -> TextSample:
    def scan(span: tuple[int, int]) -> list[tuple[int, dict[str, str], bool]]:
        cuts = enumerate((row.cut for row in rows.rows(*span)), start=span[0])
        return [
            (number, _texts(cut, default_language), bool(TIME_TOKEN.search(text_of(cut) or "")))
            for number, cut in cuts
            if cut is not None
        ]

    numbers: dict[str, array[int]] = defaultdict(lambda: array("i"))
    characters: dict[str, set[str]] = defaultdict(set)
    languages: set[str] = set()
    has_times = any(part.source.spec.pipeline == "timestamped" for part in rows.parts)
    for scanned in map_in_order(scan, rows.spans()):
        for number, texts, is_timed in scanned:
            has_times |= is_timed
            languages.update(texts)
            for code, text in texts.items():
                if text and only in (None, code):
                    numbers[code].append(number)
                    characters[code].update(text)
    lines = balanced_sample(numbers, characters, lambda n, code: _texts(rows[n].cut, default_language)[code])
    return TextSample(sorted(languages), lines, has_times)


def sample_text(rows: Collection, default_language: str | None, only: str | None = None) -> TextSample:
    """A bounded sample to learn a vocabulary from: of the language `only`, or of all."""

    def build(folder: Path) -> None:
        write_json(folder / "text.json", vars(_take_sample(rows, default_language, only)))

    if rows.key is None:
        return _take_sample(rows, default_language, only)
    pipelines = [part.source.spec.pipeline for part in rows.parts]
    folder = cached_folder(["text", rows.key, pipelines, default_language, only], build)
    return TextSample(**json.loads((folder / "text.json").read_bytes()))


def warn_of_text_faults(facts: Facts, *, is_new_model: bool, is_restyled: bool) -> None:
    if not is_first_process():
        return
    if unknown := facts.unknown_characters:
        shown = ", ".join(f"{c!r} {n} times" for c, n in unknown.most_common(_NUM_CHARACTERS_SHOWN))
        warn(
            f"the tokenizer lacks {counted(len(unknown), 'character')}, which would train as <unk>: {shown}. "
            f"The first is in {facts.first_rows['unknown']}. Replace them, or set model.add_languages."
        )
    # A new model's default switch means whatever its text teaches, so it contradicts nothing.
    origins = ["given"] if is_new_model else ["given", "default"]
    for switch, is_on in (("on", True), ("off", False)):
        # Restyling gives the rows that set no switch what the default asks for.
        own = ["given"] if is_restyled and is_on else origins
        if kinds := [kind for origin in own if (kind := f"{origin} {switch}") in facts.contradictions]:
            warn(
                f"pnc is {switch} for {counted(sum(facts.contradictions[k] for k in kinds), 'row')} whose "
                f"text has {'no ' if is_on else ''}capitals or punctuation. The first is "
                f'{facts.first_rows[kinds[0]]}. Mend the text, or give such rows "pnc": '
                f'"{"no" if is_on else "yes"}".'
            )
