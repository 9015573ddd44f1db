"""The training text, as tokenizers and their checks need it."""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress

from lhotse.cut import Cut

from nemo_like.data.cuts import is_tokenized, slots_of, text_of, where_is
from nemo_like.data.rows import Row
from nemo_like.errors import InputError
from nemo_like.files import is_unicode
from nemo_like.model import Model
from nemo_like.progress import counted, warn
from nemo_like.text.canary_prompt import TIME_TOKEN
from nemo_like.text.languages import language_code
from nemo_like.text.normalizers import has_case_or_punctuation
from nemo_like.text.protocols import asks_translation

_MAX_SAMPLE_LINES = 100_000
_MAX_REPEATS = 20
_NUM_CHARACTERS_SHOWN = 12


def texts_by_language(rows: Sequence[Row], default_language: str | None) -> dict[str, list[str]]:
    """Under the language that each is written in. One that is only spoken has an empty list."""
    texts: dict[str, list[str]] = defaultdict(list)
    for cut in (row.cut for row in rows if row.cut is not None):
        slots = slots_of(cut)
        source = language_code(slots["source_lang"] or default_language)
        target = language_code(slots["target_lang"]) or source
        with suppress(InputError):  # The screening reports an unknown task.
            target = "en" if slots["target_lang"] is None and asks_translation(slots["task"]) else target
        text = " ".join(TIME_TOKEN.sub(" ", text_of(cut) or "").split())
        if source and target:
            texts[source] += []
            texts[target] += [text] if text and is_unicode(text) else []
    return dict(sorted(texts.items()))


def balanced_sample(texts: dict[str, list[str]]) -> list[str]:
    """About as many lines of each language, so that a large one does not take all the vocabulary."""
    written = [lines for lines in texts.values() if lines]
    quota = min(max(map(len, written), default=0), _MAX_SAMPLE_LINES // max(1, len(written)))
    sample = []
    for lines in written:
        drawn = random.Random(0).sample(lines, min(quota, len(lines)))
        sample += (drawn * _MAX_REPEATS)[:quota]
        # A character that the sample misses would become <unk>.
        sample += sorted({character for line in lines for character in line} - {" "})
    return sample


def warn_of_text_faults(model: Model, cuts: Sequence[Cut], *, is_new_model: bool) -> None:
    unknown, first_unknown = Counter[str](), ""
    contradictions: dict[bool, list[str]] = {True: [], False: []}
    for cut in (cut for cut in cuts if not is_tokenized(cut)):
        given = slots_of(cut)
        slots = model.prompt.resolve(given)
        text = model.prompt.plain_text(text_of(cut) or "", slots)
        if characters := model.tokenizer.unknown_characters(text, slots["target_lang"]):
            unknown.update(characters)
            first_unknown = first_unknown or where_is(cut)
        # A new model's default switch means whatever its text teaches, so it contradicts nothing.
        is_checked = "pnc" in model.prompt.slots and text and ("pnc" in given or not is_new_model)
        if is_checked and slots["pnc"] != has_case_or_punctuation(text):
            contradictions[slots["pnc"]].append(where_is(cut))
    if unknown:
        shown = ", ".join(f"{c!r} {n} times" for c, n in unknown.most_common(_NUM_CHARACTERS_SHOWN))
        warn(
            f"the tokenizer lacks {counted(len(unknown), 'character')}, which would train as <unk>: {shown}. "
            f"The first is in {first_unknown}. Replace them, or set model.add_languages."
        )
    for is_on, places in contradictions.items():
        if places:
            warn(
                f"pnc is {'on' if is_on else 'off'} for {counted(len(places), 'row')} whose text has "
                f"{'no ' if is_on else ''}capitals or punctuation. The first is {places[0]}. "
                f'Mend the text, or give such rows "pnc": "{"no" if is_on else "yes"}".'
            )
