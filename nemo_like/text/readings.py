"""The `auto` normaliser. It keeps every word, number and sign, and lists the other ways to write them.

No single normal form would do: "two five" and "twenty five" can each be written 25, and are not the same.
So a reference stays as it is written, and a prediction is read in the way that comes closest to it.
"""

import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from functools import cache, lru_cache, partial

import regex

from nemo_like.text import numerals
from nemo_like.text.normalizers import letter_variants, lower, plain_letters
from nemo_like.text.words import split_words

Words = tuple[str, ...]
_Speller = Callable[[], Iterable[str]]

# A telephone number has at least this many digits, and a postcode that many.
_MIN_DIGITS_IN_GROUPS, _MIN_DIGITS_ALONE = 7, 5
# Longer than any account number, so a model's loop, which is one word.
_MAX_DIGITS_ALONE = 40
_MAX_ACRONYM = 8

_FILLERS = {"uh", "um", "hmm", "mhm", "mmm", "mm"}
_BEFORE_MILLIMETRES = {"in", "per", "of", "square", "cubic", "many", "few", "half"}
_CONTRACTIONS = {"won't": "will not", "can't": "can not", "cannot": "can not", "shan't": "shall not"}
_CONTRACTIONS |= {"let's": "let us", "ain't": "aint", "uh-huh": "uhhuh", "uh-uh": "uhuh"}
_ENDINGS = {"n't": "not", "'re": "are", "'ll": "will", "'ve": "have", "'m": "am"}
_OPEN_ENDINGS = {"'s": ("is", "has"), "'d": ("would", "had")}
_ALSO_WRITTEN = {
    "en": numerals.parse_table("""
        mr:mister mrs:missus,misses ms:miss,miz dr:doctor,drive st:saint,street prof:professor capt:captain
        gov:governor gen:general sen:senator rep:representative pres:president rev:reverend hon:honorable
        lt:lieutenant col:colonel sgt:sergeant jr:junior sr:senior esq:esquire asst:assistant mt:mount
        ave:avenue rd:road blvd:boulevard dept:department inc:incorporated ltd:limited co:company vs:versus
        approx:approximately etc:et_cetera,etcetera ok:okay alright:all_right oh:zero,o ma'am:madam
        gonna:going_to wanna:want_to gotta:got_to kinda:kind_of sorta:sort_of dunno:do_not_know y'all:you_all
        woulda:would_have coulda:could_have shoulda:should_have percent:per_cent negative:minus
        am:a_m pm:p_m jan:january feb:february aug:august sept:september oct:october nov:november dec:december
    """),
    "de": numerals.parse_table("""
        dr:doktor prof:professor nr:nummer bzw:beziehungsweise usw:und_so_weiter
        zb:zum_beispiel ca:circa,zirka
    """),
    "es": numerals.parse_table("sr:señor sra:señora srta:señorita dr:doctor dra:doctora ud:usted"),
    "fr": numerals.parse_table("mme:madame mlle:mademoiselle dr:docteur"),
}
_MONTHS = """january february march april may june july august september october november december
    jan feb mar apr jun jul aug sep sept oct nov dec""".split()  # noqa: SIM905
_MONEY_SCALES = {"k": "thousand", "m": "million", "b": "billion", "bn": "billion"}

_WORD = r"\p{L}[\p{L}\p{M}]*(?:'\p{L}[\p{L}\p{M}]*)*"
# In a script without spaces, a letter can come right before a number or its sign.
_CASED = r"[\p{Lu}\p{Ll}]"
_POINT_NUMBER = r"[1-9]\d{0,2}(?:(?:,\d\d)*(?:[,']\d{3})+|(?: 000)+)(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?"
_COMMA_NUMBER = r"[1-9]\d{0,2}(?:(?:[. ']\d{3})+|(?:,\d{3}){2,})(?!\d)(?:,\d+)?|\d+(?:[.,]\d+)?"
_NEXT_WORD = regex.compile(r"[ -]?(\p{L}+|[%°\p{Sc}])")
_ORDINAL_SUFFIX = r"er|ère|re|ème|e|ste|de|\.?[oa]|-\p{Cyrillic}{1,2}"
_YEARS = regex.compile(r"(?:(?:1\d|20)\d\d\b[ -]?)+")
_RANGE = regex.compile(r"[1-9]\d{0,3}-[1-9]\d{0,2}|[1-9]\d*-[1-9]\d*00|[1-9]\d?-[1-9]\d+")
_DATE_OR_ADDRESS = regex.compile(r"(?:\d\d?[-./]){2}\d+|\d{4}(?:[-./]\d\d?){2}|\d+(?:\.\d+){3}")
_AFTER_NUMERAL = regex.compile(r"(?<=\d[ -]?)um(?![,\w])")
_ROMAN_UNITS = ("", "I", "II", "III", "IV", "V", "VI", "VII", "VIII", "IX")
_ROMAN = {"X" * (n // 10) + _ROMAN_UNITS[n % 10]: str(n) for n in range(2, 40) if n not in (5, 10)}
_TIME = regex.compile(r"([01]?\d|2[0-4])[:.]([0-5]\d)")


@cache
def _grammar(language: str | None) -> tuple[regex.Pattern, list[str]]:
    """The pattern of a token, and its kinds. The first that fits wins, and names a `WordLattice` method."""
    plain = _COMMA_NUMBER if numerals.has_decimal_comma(language) else _POINT_NUMBER
    number = rf"(?P<number>{plain}|(?<![\w.])\.\d+)"
    scale = rf"(?P<scale>(?i: (?:{'|'.join(numerals.SCALES)})\b))"
    suffix = "(?i:st|nd|rd|th|'?s)" if language == "en" else _ORDINAL_SUFFIX
    kinds = {
        "tag": rf"</?(?P<name>{_WORD})>|>>+",
        "abbreviation": r"(?<!\p{L})(?:\p{Latin}\.)+\p{Latin}(?![\p{L}'])",
        "unit": r"(?<=\d[ -]?)(?:k?m/[hs]|[ck]?m[23]|mW|MW)\b|° ?[CFcf]\b",
        "word": rf"{_WORD}(?:-{_WORD})*",
        "time": r"(?<![\d:])(?:[01]?\d|2[0-4]):[0-5]\d(?![\d:])",
        "amount": rf"(?P<symbol>\p{{Sc}} ?|(?<!\d ?)%){number}(?:{scale}|(?P<scale>(?i:bn|[kmb])\b))?"
        rf"|{number}{scale}? ?(?P<symbol>%|\p{{Sc}}(?!\d))",
        "groups": rf"(?!(?>{plain})(?![ ./)-]+\d))"
        r"\d++(?:(?:\.\d++){2,}+|(?:/\d++){2}|(?:(?:\)? \(?|\)|-)\d++(?![.,:/]\d| ?[%°\p{Sc}]|\p{Ll}))++)",
        "numeral": rf"{number}(?:{scale}|(?P<suffix>{suffix})\b)?",
        "between": r"(?<=[\d%°\p{Sc}])(?:[-~〜/:x*]| [-/x*] )(?=\p{Sc}?\d)",
        "minus": rf"(?<!{_CASED}|[\d-])-(?=\p{{Sc}}?\.?\d)|(?<=\b(?:A|B|AB|O|Rh))-(?![\w-]| (?:[Aa]|and)\b)",
        # Feet and inches, unless the mark closes a quotation.
        "length": r"(?<=\d)(?:′′?|(?<!(?:^|[\s(])\"[^\"]{0,200})\"|(?<!(?:^|[\s(])'[^']{0,200})''?)(?!\p{L})",
        "link": rf"(?<={_CASED}|\d)[/.](?={_CASED})",
        "sign": r"(?![~|¦])[\p{Sm}\p{Sc}#%&@°‰§♯♭]|(?<=\d)\^|\p{N}",
    }
    return regex.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in kinds.items())), [*kinds]


@cache
def _american_spellings() -> dict[str, str]:
    from whisper_normalizer.english import EnglishSpellingNormalizer

    # A tonne is not a ton. One entry of the list ends in a stray HTML tag.
    pairs = EnglishSpellingNormalizer().mapping.items()
    return {old: new.partition("<")[0] for old, new in pairs if not old.startswith("tonne")}


@cache
def _number_words() -> frozenset[str]:
    spelt = (word for number in range(100) for word in next(numerals.cardinals(str(number), "en")).split())
    return frozenset({*spelt, *numerals.SCALES})


def _english_words(word: str) -> list[str]:
    if not word.isascii():
        word = regex.sub(r"(?<=\p{Latin})\p{Mn}+", "", unicodedata.normalize("NFD", word))
        word = unicodedata.normalize("NFC", word).replace("æ", "ae").replace("œ", "oe")
    if word in _CONTRACTIONS:
        return _CONTRACTIONS[word].split()
    for ending, meaning in _ENDINGS.items():
        if word.endswith(ending) and word != ending:
            return [*_english_words(word.removesuffix(ending)), meaning]
    stem, apostrophe, rest = word.partition("'")
    return split_words(_american_spellings().get(stem, stem) + apostrophe + rest)


@lru_cache(maxsize=100_000)
def _words(text: str, language: str | None) -> Words:
    """The normalised words of a text that has no punctuation but hyphens."""
    words = lower(plain_letters(text, language), language)
    if language != "en":
        return tuple(split_words(words.replace("-", " ")))
    parts = _CONTRACTIONS.get(words, words).replace("-", " ").split()
    return tuple(word for part in parts for word in _english_words(part))


@lru_cache(maxsize=100_000)
def _other_spellings(written: str, language: str | None) -> Words:
    word = lower(written, language)
    others = [*letter_variants(written, language), *_ALSO_WRITTEN.get(language or "", {}).get(word, [])]
    if written.isupper() and len(written) <= _MAX_ACRONYM and written.isalpha():
        others.append(" ".join(written))
    if number := _ROMAN.get(written):
        others += [number, *numerals.cardinals(number, language)]
        others += [f"{the} {text}" for text in numerals.ordinals(number, language) for the in ("", "the")]
    if language == "en":
        others += [f"{word[:-2]} {meaning}" for meaning in _OPEN_ENDINGS.get(word[-2:], ())]
    return tuple(other for other in others if lower(other, language) != word)


@dataclass(frozen=True)
class Alternative:
    """The words of a text from `start` to `stop`, and a function that lists other ways to write them.

    It is called only where the two texts differ, since spelling numbers is slow.
    """

    start: int
    stop: int
    spell: _Speller


class WordLattice:
    """The words of a text as it is written, and the alternatives to runs of them, which may overlap."""

    def __init__(self, text: str, language: str | None) -> None:
        self.language = language
        self.words: list[str] = []
        self.alternatives: list[Alternative] = []
        self._text, self._last_number = plain_letters(text, language), Alternative(0, 0, tuple)
        self._read(0, len(self._text))
        if language == "en":
            self._offer_english_phrases()

    def readings(self, alternative: Alternative) -> list[Words]:
        """The other ways to write the words that `alternative` covers."""
        own = tuple(self.words[alternative.start : alternative.stop])
        found = dict.fromkeys(_words(text, self.language) for text in alternative.spell())
        return [words for words in found if words and words != own]

    def _read(self, start: int, stop: int) -> None:
        pattern, kinds = _grammar(self.language)
        for match in pattern.finditer(self._text, start, stop):
            getattr(self, f"_{next(filter(match.group, kinds))}")(match)

    def _add(self, words: Iterable[str], spell: _Speller | None = None) -> None:
        start = len(self.words)
        self.words += words
        if spell is not None:
            self._offer(start, spell)

    def _offer(self, start: int, spell: _Speller) -> None:
        """Adds an alternative to the words from `start` to the last one so far."""
        if 0 <= start < len(self.words):
            self.alternatives.append(Alternative(start, len(self.words), spell))

    def _follows_number(self) -> bool:
        return bool(self.words) and (self.words[-1][-1].isdigit() or self.words[-1] in _number_words())

    def _tag(self, match: regex.Match) -> None:
        self._add(_words(match["name"] or "", self.language))

    def _abbreviation(self, match: regex.Match) -> None:
        letters = match[0].replace(".", "")
        others = (" ".join(letters), *_other_spellings(letters, self.language))
        self._add([lower(letters, self.language)], lambda: others)

    def _unit(self, match: regex.Match) -> None:
        written = match[0].replace(" ", "")
        # Only their case tells a milliwatt from a megawatt.
        symbol = written if numerals.is_unit(written) else written.lower()
        self._add([symbol], lambda: [symbol.replace("/", " "), *numerals.names_of(symbol, self.language)])

    def _word(self, match: regex.Match) -> None:
        start, written, language = len(self.words), match[0], self.language
        is_whole = language == "en" and written.lower() in _CONTRACTIONS
        for part in [written] if is_whole else written.split("-"):
            word = lower(part, language)
            # A symbol of one letter, or "in", is more often something else.
            is_unit = numerals.is_unit(word) and (self._follows_number() or (word[1:] and word != "in"))
            if language == "en" and word in _FILLERS:
                is_meant = self._follows_number() or not _BEFORE_MILLIMETRES.isdisjoint(self.words[-1:])
                is_micrometre = word == "um" and _AFTER_NUMERAL.match(self._text, match.start())
                if not (is_micrometre or (word == "mm" and is_meant)):
                    continue
            place, others = len(self.words), _other_spellings(part, language)
            self._add(_words(part, language), partial(iter, others) if others else None)
            if is_unit:
                self._offer(place, partial(numerals.names_of, word, language))
        if "-" in written and not _number_words().issuperset(self.words[start:]):
            self._offer(start, lambda: [written.replace("-", "")])

    def _time(self, match: regex.Match) -> None:
        hour, minute = match[0].split(":")
        hour = str(int(hour))
        spell = partial(numerals.clock_times, hour, minute, self.language)
        self._add([f"{hour}:{minute}"], spell)
        self._offer_with_clock_word(match, spell)

    def _offer_with_clock_word(self, match: regex.Match, spell: _Speller) -> None:
        """German writes "10:30 Uhr", and says "zehn Uhr dreißig"."""
        if (word := self._next_word(match)) in ("uhr", "uur"):
            start = len(self.words) - 1
            self.alternatives.append(Alternative(start, start + 2, lambda: [t for t in spell() if word in t]))

    def _value(self, written: str) -> str:
        """Digits, with a point before any decimals."""
        # Mexico writes 1,000 where Spain writes 1.000.
        is_grouped = written.count(",") > 1 or (
            self.language == "es" and regex.fullmatch(r"[1-9]\d*,\d{3}", written)
        )
        if is_grouped or not numerals.has_decimal_comma(self.language):
            value = regex.sub("[, ']", "", written)
        else:
            value = regex.sub(r"[ ']|(?<=^[1-9][\d.]*)\.(?=\d{3}(?!\d))", "", written).replace(",", ".")
        return f"0{value}" if value.startswith(".") else value

    def _add_number(self, value: str, spell: _Speller, *, is_code: bool = False) -> None:
        start, language = len(self.words), self.language
        # "A 100 mg dose" has its "a" already, but "2 100 mg doses" are not two hundred.
        article = "" if self._follows_number() else "a "

        def readings() -> list[str]:
            return [value, *(form for text in spell() for form in (text, text.removeprefix(article)))]

        if is_code:
            for place, digit in enumerate(value):
                self._add([digit], partial(numerals.digit_by_digit, digit, language))
                if place and value[place - 1] != "0":  # Many say a code in pairs.
                    pair = value[place - 1 : place + 1]
                    self._offer(len(self.words) - 2, partial(numerals.cardinals, pair, language))
        else:
            self._add([value])
        self._last_number = Alternative(start, len(self.words), readings)
        self.alternatives.append(self._last_number)

    def _add_quantity(self, match: regex.Match, value: str) -> None:
        start, language = len(self.words), self.language
        self._add_number(value, partial(numerals.cardinals, value, language))
        if scale := (match["scale"] or "").strip().lower():
            self._add([scale := _MONEY_SCALES.get(scale, scale)])
            whole = f"{Decimal(value).scaleb(numerals.SCALES[scale]):f}"
            self._offer(start, lambda: [whole, *numerals.cardinals(whole, language)])

    def _amount(self, match: regex.Match) -> None:
        start, symbol, value = len(self.words), match["symbol"].strip(), self._value(match["number"])
        value = value if symbol == "%" else value.removesuffix(".00")
        self._add_quantity(match, value)
        self._add([symbol], partial(numerals.names_of, symbol, self.language))
        if not match["scale"]:
            self._offer(start, partial(numerals.amounts, value, symbol, self.language))

    def _next_word(self, match: regex.Match) -> str:
        following = _NEXT_WORD.match(self._text, match.end())
        return lower(following[1], self.language) if following else ""

    def _groups(self, match: regex.Match) -> None:
        """A telephone number is scored by its digits, however they are grouped."""
        written, language = match[0], self.language
        groups = regex.findall(r"\d+", written)
        is_code = (
            sum(map(len, groups)) >= _MIN_DIGITS_IN_GROUPS
            and not any(shape.fullmatch(written) for shape in (_YEARS, _RANGE, _DATE_OR_ADDRESS))
            and self._next_word(match) not in numerals.measures(language)
        )
        if is_code or len(groups) > 2:
            for group in groups:
                value = group if is_code or len(group) > 2 else str(int(group))
                spell = partial(_whole_number, group, language, is_label=True, is_ordinal=not is_code)
                self._add_number(value, spell, is_code=is_code)
        else:
            self._read(match.start(), match.start() + len(groups[0]))
            self._read(match.start() + len(groups[0]), match.end())

    def _numeral(self, match: regex.Match) -> None:
        value, language, following = self._value(match["number"]), self.language, self._next_word(match)
        if match["scale"]:
            self._add_quantity(match, value)
        elif (suffix := (match["suffix"] or "").lower().strip("'.-")) and value.isdigit():
            self._add([value + suffix], partial(_with_suffix, value, suffix, language))
        elif "." in value:
            time = following not in numerals.measures(language) and _TIME.fullmatch(match[0])
            times = [*numerals.clock_times(str(int(time[1])), time[2], language)] if time else []
            times = [text for text in times if not text.replace(" ", "").isdigit()]  # 12.50 is not 1250.
            self._add_number(value, lambda: [*numerals.cardinals(value, language), *times])
            self._offer_with_clock_word(match, lambda: times)
            self._add([suffix] if suffix else [])
        else:
            # "Two five milligram tablets" and "one, two tablets" are not 25 and 12.
            is_counting = len(value) == 2 and len(following) > 1 and following not in _number_words()
            is_counting |= len(value) == 2 and self._text.startswith("/", match.end())
            is_label = not is_counting and following not in numerals.measures(language)
            is_ordinal = self._may_be_ordinal(match, following)
            is_long = len(value) >= _MIN_DIGITS_ALONE and is_label and not value.endswith("000")
            is_code = match[0].isdigit() and len(value) <= _MAX_DIGITS_ALONE and (is_long or value[0] == "0")
            is_label = is_label or is_code or following in ("year", "年", "г", "года", "году")
            spell = partial(_whole_number, value, language, is_label=is_label, is_ordinal=is_ordinal)
            self._add_number(value, spell, is_code=is_code)

    def _may_be_ordinal(self, match: regex.Match, following: str) -> bool:
        if self.language == "en":
            return following in _MONTHS or any(word in _MONTHS for word in self.words[-1:])
        # Slavic languages say their dates and years so, and write no sign of it.
        return self._text.startswith(".", match.end()) or self.language in ("ru", "uk", "be", "bg", "pl")

    def _between(self, match: regex.Match) -> None:
        """A range, a ratio, a product or a fraction."""
        sign = {"x": "×", "*": "×", "~": "-", "〜": "-"}.get(match[0].strip(), match[0].strip())
        number, language = self._last_number, self.language
        self._add([sign], partial(numerals.names_of, sign, language))
        first, second = self.words[number.start], regex.match(r"\d*", self._text, pos=match.end())[0]
        if sign == "/" and len(first) == 1 and second.isdigit() and len(second) < 3 and first < second:
            if language == "en":
                spell = partial(numerals.fractions, first, second)
                self.alternatives.append(Alternative(number.start, len(self.words) + 1, spell))
        elif sign != "×" and number.stop == len(self.words) - 1:
            self._offer(number.start, number.spell)  # The sign may go unsaid.

    def _minus(self, match: regex.Match) -> None:
        self._add(["−"], partial(numerals.names_of, "−", self.language))

    def _length(self, match: regex.Match) -> None:
        sign = "′" if match[0] in "′'" else "″"
        self._add([sign], partial(numerals.names_of, sign, self.language))
        if sign == "″" and self.words[-3:-2] == ["′"]:  # As in "five foot ten".
            self._offer(self._last_number.start, self._last_number.spell)

    def _link(self, match: regex.Match) -> None:
        """As in "mg/kg" and "example.com". It is no word, but may be said as one."""
        names = numerals.names_of("/", self.language) if match[0] == "/" else ["dot"]
        last = "".join(self.words[-1:])
        forms = [last, *(numerals.names_of(last, self.language) if numerals.is_unit(last) else [])]
        self._offer(len(self.words) - 1, lambda: [f"{form} {name}" for form in forms for name in names])

    def _sign(self, match: regex.Match) -> None:
        self._add([match[0]], partial(numerals.names_of, match[0], self.language))

    def _offer_english_phrases(self) -> None:
        for place, (word, following) in enumerate(zip(self.words, self.words[1:], strict=False)):
            others: list[str] = []
            if word == "a" and following in numerals.SCALES:
                self.alternatives.append(Alternative(place, place + 1, lambda: ["one"]))
            elif word == "no" and following[0].isdigit():
                self.alternatives.append(Alternative(place, place + 1, lambda: ["number"]))
            elif word in numerals.SCALES and following == "and":
                others = [word] if _number_words().intersection(self.words[place + 2 : place + 3]) else []
            elif word in ("double", "triple") and (following in _number_words() or following == "oh"):
                digit = next((d for d in "123456789" if following in numerals.cardinals(d, "en")), "0")
                others = [*numerals.digit_by_digit(digit * (2 if word == "double" else 3), "en")]
            if others:
                self.alternatives.append(Alternative(place, place + 2, partial(iter, others)))


def _whole_number(value: str, language: str | None, *, is_label: bool, is_ordinal: bool) -> Iterator[str]:
    # A leading zero is said, except in the day or month of a date.
    if value[0] != "0" or len(value) <= 2:
        yield from numerals.cardinals(value, language)
    if is_label or len(value) == 1:
        yield from numerals.labels(value, language)
    if is_ordinal:
        yield from numerals.ordinals(value, language)


def _with_suffix(value: str, suffix: str, language: str | None) -> Iterator[str]:
    """An ordinal or a decade, unless the suffix is a unit or a letter, as in "30s" and "5a"."""
    yield from numerals.decades(value) if suffix == "s" else numerals.ordinals(value, language)
    if len(suffix) == 1:
        for number in [value, *numerals.cardinals(value, language)]:
            yield from (f"{number} {name}" for name in [suffix, *numerals.names_of(suffix, language)])
