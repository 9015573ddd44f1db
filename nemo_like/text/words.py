"""Cuts text into words, in any script, and judges where a segment or a line may break between them."""

import itertools
from collections.abc import Sequence
from enum import Enum
from functools import cache

import budoux
import regex

from nemo_like.text.languages import guess_language

# The scripts that put no spaces between words.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}ー"
_WORD = regex.compile(rf"[{_UNSPACED}]\p{{M}}*|[^\s{_UNSPACED}]+")
_STARTS_UNSPACED = regex.compile(rf"[{_UNSPACED}「『（《]")
_SPACE_BESIDE_UNSPACED = regex.compile(rf"(?<=[{_UNSPACED}]) | (?=[{_UNSPACED}])")
_SPOKEN = regex.compile(r"[\p{L}\p{M}\p{N}]")
_OPENS = regex.compile(r"[\p{Ps}\p{Pi}¿¡]+$")
_LEADING_MARKS = regex.compile(r"[\p{Terminal_Punctuation}\p{Pe}\p{Pf}]++(?<![.:])|[.:](?!\d)")


def split_words(text: str) -> list[str]:
    """Words between spaces. In an unspaced script, each character with its marks is a word."""
    return _WORD.findall(text)


def join_words(words: list[str]) -> str:
    return _SPACE_BESIDE_UNSPACED.sub("", " ".join(words))


def with_leading_space(text: str) -> str:
    """`text` as it would follow other text."""
    return text if not text or _STARTS_UNSPACED.match(text) else f" {text}"


def is_spoken(text: str) -> bool:
    """Whether `text` has a letter or a digit, and is not only punctuation."""
    return _SPOKEN.search(text) is not None


def cut_into_words(text: str) -> list[str]:
    """Pieces that join to `text`. Punctuation that stands alone goes with a neighbour."""
    ends: list[int] = []
    for start, end in (match.span() for match in _WORD.finditer(text)):
        if is_spoken(text[start:end]):
            # With no spaces, the comma of "好，OK" is found with the word after it.
            if ends and ends[-1] == start and (marks := _LEADING_MARKS.match(text, start, end)):
                ends[-1] = marks.end()
            ends.append(end)
        elif ends:
            opener = _OPENS.search(text, pos=start, endpos=end)
            if opener is None or opener.start() > start:
                ends[-1] = end if opener is None else opener.start()
    ends[-1:] = [len(text)] if text else []
    return [text[start:end] for start, end in zip([0, *ends], ends, strict=False)]


# Breaks


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


# These come before a name or a term, and so end no sentence.
_TITLES = _set("""
    Mr Mrs Ms Mx Dr Drs Prof Rev Hon Gen Col Capt Lt Sgt Maj Cpl Adm Cmdr Sen Rep Gov Pres Fr Mt Ft Messrs
    Hr Frl Dipl Ing Mag Mme Mlle MM Mgr Pr Ste Sra Srta Sres Dra Dña Lic Profa Sig Dott Avv Dhr Mevr Doç Sn
    vs cf viz e.g i.e z.B d.h bzw ca ggf vgl inkl evtl sog bspw zzgl med bijv mevr dhr dr prof mgr inż np
    ул им проф акад св тов т.е डॉ
""")
# These may end one. So may any initial, and any letters with dots between them.
_ABBREVIATIONS = _set("""
    st sr jr inc ltd co corp bros ave rd blvd dept univ etc approx al esq ph.d m.sc b.sc
    jan feb apr aug sept oct nov dec usw str mio mrd tel ud uds av др пр руб тыс млн млрд гг стр
""")
_BEFORE_NUMBER = _set("no nos nr fig figs vol ch sec art abs pp eq ref op ext apt kap bd pág núm рис")
# Words that have a capital only at the start of a sentence.
_OPENERS = _set("""
    The A An It He She They We You I This That These Those There Then But And So Or If When What Why How Who
    In On At As For After Now Yes No My His Her Our Their Your Is Are Do Did Please Thank Let
    Der Die Das Ein Eine Er Es Sie Wir Ich Ihr Du Und Aber Dann Danach Da Doch Wenn Was Wie Wer Im Am Bitte
    Le La Les Il Elle Nous Je Et Mais El Los Las Pero Он Она Они Мы Я Это Но И А
""")
_BEFORE_ORDINAL = _set("am im vom zum zur beim der das dem den des bis seit ab seinem seinen ihrem ihren")
_MONTHS = _set("Januar Jänner Februar März Mai Juni Juli Oktober Dezember")
# Most other languages of Europe write an ordinal as "3.".
_NO_ORDINAL_DOT = _set("en fr es it pt nl ro ru uk el ja zh ko th he hi ar fa ur")
_CONTEXT_WORDS = 8
_MAX_ABBREVIATION = 6
_CLOSERS = r"[\p{Pe}\p{Pf}\"']*$"
_ENDS_SENTENCE = regex.compile(rf"\p{{Sentence_Terminal}}{_CLOSERS}")
_ENDS_CLAUSE = regex.compile(rf"\p{{Terminal_Punctuation}}{_CLOSERS}")
_DOTTED = regex.compile(r"(?:^|[\s\p{Ps}\p{Pi}\"¿¡-])([\p{L}\p{M}\d]+(?:\.[\p{L}\d]+)*)\.$")
_INITIALS = regex.compile(r"(?!I$)\p{LC}(\.\p{LC})*")
_ORDINAL = regex.compile(r"\d{1,3}|\d\d?\.\d\d?|[IVX]{2,5}")
_FIRST_WORD = regex.compile(r"[\p{L}\d]+\.?")
_KANA = regex.compile(r"[\p{Hiragana}\p{Katakana}]")
# The scripts that BudouX can find phrases in.
_MODELLED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}ー]")


class Break(Enum):
    """What lies between two words. The value says how good a place it is to break the text."""

    # Inside a word, or between an abbreviation or ordinal and what it belongs to.
    BOUND = 0.0
    # Found by a model, in a script without spaces, and so less sure than a space.
    PHRASE = 0.1
    WORD = 0.2
    CLAUSE = 0.5
    SENTENCE = 0.8


def breaks_between(words: Sequence[str]) -> list[Break]:
    """The break before each word but the first. A word has its punctuation, and any space before it."""
    text = "".join(words)
    phrase_starts = _phrase_starts(text) if _MODELLED.search(text) else set()
    breaks, offset = [], 0
    for place, (before, after) in enumerate(itertools.pairwise(words), start=1):
        offset += len(before)
        is_unspaced = [bool(_MODELLED.search(word)) for word in (before[-2:], after[:2])]
        if before.endswith(".") and not any(is_unspaced) and (dotted := _DOTTED.search(before)):
            kind = _after_dot(dotted[1], words, place)
        elif _ENDS_SENTENCE.search(before):
            kind = Break.SENTENCE
        elif _ENDS_CLAUSE.search(before) or (all(is_unspaced) and after[:1].isspace()):
            kind = Break.CLAUSE
        elif any(is_unspaced) and not after[:1].isspace():
            kind = Break.PHRASE if offset in phrase_starts else Break.BOUND
        else:
            kind = Break.BOUND if before.strip() in ("Mr", "Mrs", "Ms", "Dr", "Mme") else Break.WORD
        breaks.append(kind)
    return breaks


def _after_dot(stem: str, words: Sequence[str], place: int) -> Break:
    """The break before `words[place]`, which follows `stem` and a dot."""
    following = match[0] if (match := _FIRST_WORD.search(words[place])) else ""
    is_opener = following in _OPENERS
    if stem in _TITLES or (stem.lower() in _BEFORE_NUMBER and following[:1].isdigit()):
        return Break.BOUND
    if _INITIALS.fullmatch(stem) or stem.lower() in _ABBREVIATIONS:
        # The second half of "z. B." or "d. h.".
        is_pair = len(stem) == 1 and place > 1 and regex.fullmatch(r"\s*\p{Ll}\.", words[place - 2])
        if is_opener and not is_pair:
            return Break.SENTENCE
        return Break.WORD if following.islower() and len(stem) > 1 else Break.BOUND
    if _ORDINAL.fullmatch(stem) and not is_opener:
        return Break.BOUND if following.islower() or _is_ordinal(words, place, following) else Break.SENTENCE
    # An abbreviation that no list has, unless the text has no capitals to show where sentences start.
    if following.islower() and len(stem) <= _MAX_ABBREVIATION and not words[0].islower():
        return Break.BOUND if stem[0].isupper() else Break.CLAUSE
    return Break.SENTENCE


def _is_ordinal(words: Sequence[str], place: int, following: str) -> bool:
    """Whether the number and dot before `place` are an ordinal, though a capital follows."""
    if following in _MONTHS or (place > 1 and words[place - 2].strip().lower() in _BEFORE_ORDINAL):
        return True
    context = "".join(words[max(place - _CONTEXT_WORDS, 0) : place + _CONTEXT_WORDS])
    return guess_language(context) not in _NO_ORDINAL_DOT


def _phrase_starts(text: str) -> set[int]:
    if _KANA.search(text):
        script = "japanese"
    elif regex.search(r"\p{Thai}", text):
        script = "thai"
    else:
        is_traditional = len(text.encode("big5", "ignore")) > len(text.encode("gb2312", "ignore"))
        script = "traditional_chinese" if is_traditional else "simplified_chinese"
    return set(itertools.accumulate(map(len, _parser(script).parse(text))))


@cache
def _parser(script: str) -> budoux.Parser:
    return getattr(budoux, f"load_default_{script}_parser")()
