"""Builds HTML, for the viewer and for a run's report.

Every string is escaped unless it is `Markup` that came from here, so users' text always stays text.
"""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from markupsafe import Markup, escape

from nemo_like.logging import printable
from nemo_like.text.alignment import AlignedSpan
from nemo_like.text.words import join_words, with_leading_space

Content: TypeAlias = str | Iterable["Content"] | None


def join(*contents: Content) -> Markup:
    """The contents as one piece of HTML. None is left out."""
    parts = []
    for content in contents:
        if isinstance(content, Markup):
            parts.append(content)
        elif isinstance(content, str):
            # Control codes are spelt out: they would be invisible, or turn the text after them round.
            parts.append(escape("\n".join(map(printable, content.split("\n")))))
        elif content is not None:
            parts.append(join(*content))
    return Markup().join(parts)


def tag(selector: str, *contents: Content, **attributes: object) -> Markup:
    """`tag("td.number", "1", data_row=2)`. An attribute that is None is left out."""
    name, *classes = selector.split(".")
    given = {"class": " ".join(filter(None, classes)) or None} | attributes
    written = "".join(
        f' {key.replace("_", "-")}="{join(str(value))}"' for key, value in given.items() if value is not None
    )
    return Markup(f"<{name}{written}>" + ("" if name in ("img", "meta") else f"{join(*contents)!s}</{name}>"))


def note(*contents: Content) -> Markup:
    return tag("p.note", *contents)


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}… ({len(text) - limit:,} more characters)"


def speech(selector: str, content: Content, language: str | None) -> Markup:
    """A transcript. The language picks the right forms of characters that Japanese and Chinese share."""
    shown = join(content)
    direction = writing_direction(shown.striptags())
    return tag(f"{selector}.speech", shown, dir=direction, lang=language and language[:20])


def writing_direction(text: str) -> str:
    """That of most of its first words. A browser goes by the first letter, which may be a foreign name's."""
    kinds = Counter(unicodedata.bidirectional(word[0]) for word in text[:400].split())
    balance = kinds["R"] + kinds["AL"] - kinds["L"]
    return "rtl" if balance > 0 else "ltr" if balance < 0 else "auto"


def marked_words(runs: Iterable[AlignedSpan], limit: int) -> Markup:
    """A word diff of about `limit` characters at most: `del` was missed, and `ins` written in its place."""
    parts: list[Content] = []
    for run in runs:
        if limit <= 0:
            return join(parts, " …")
        missed, written = join_words(run.reference), join_words(run.prediction)
        if parts and with_leading_space(missed or written).startswith(" "):
            parts.append(" ")
        if run.is_correct:
            parts.append(shortened(missed, limit))
        else:
            pairs = (("del", missed), ("ins", written))
            parts += [tag(name, shortened(words, limit)) for name, words in pairs if words]
        limit -= max(len(missed), len(written))
    return join(parts)


def table(selector: str, headings: Sequence[str], rows: Iterable[Sequence[Content]]) -> Markup:
    """A heading that starts with > has a column of numbers."""
    kinds = [".number" * heading.startswith(">") for heading in headings]
    head = tag("tr", (tag(f"th{kind}", text.lstrip(">")) for kind, text in zip(kinds, headings, strict=True)))
    body = (
        tag("tr", (tag(f"td{kind}", cell) for kind, cell in zip(kinds, row, strict=True))) for row in rows
    )
    return tag(selector, tag("thead", head), tag("tbody", body))


def figure(value: str, label: Content) -> Markup:
    """A large number with its label."""
    return tag("div.figure", tag("b", value), tag("span", label))
