"""The ways to say a numeral, a time, an amount, a unit or a sign, for the `auto` normaliser.

They come from Unicode's CLDR where it has them.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from functools import cache, lru_cache
from typing import TYPE_CHECKING

from babel import Locale, localedata
from babel.numbers import get_currency_name, get_decimal_symbol
from babel.units import UnknownUnitError, format_unit

if TYPE_CHECKING:
    from unicode_rbnf import RbnfEngine

SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
# The spelling rules work in floating point.
_MAX_DIGITS = 15
# Between them they take each language's every plural form.
_COUNTS = (1, 2, 5, 11, 100, 1.5)
_CLDR_CODES = {"jw": "jv", "no": "nb", "tl": "fil"}


def parse_table(text: str) -> dict[str, list[str]]:
    """Reads `key:one,two` entries, in which an underscore is a space."""
    entries = (entry.rpartition(":") for entry in text.split())
    return {key: values.replace("_", " ").split(",") for key, _, values in entries}


# CLDR's names, by the symbol in lower case.
_UNITS = parse_table("""
    mm:length-millimeter cm:length-centimeter m:length-meter,duration-minute km:length-kilometer
    μm:length-micrometer nm:length-nanometer in:length-inch ft:length-foot yd:length-yard mi:length-mile
    mg:mass-milligram μg:mass-microgram mcg:mass-microgram ug:mass-microgram g:mass-gram kg:mass-kilogram
    lb:mass-pound lbs:mass-pound oz:mass-ounce ml:volume-milliliter cl:volume-centiliter dl:volume-deciliter
    l:volume-liter cc:volume-cubic-centimeter gal:volume-gallon tsp:volume-teaspoon tbsp:volume-tablespoon
    ms:duration-millisecond s:duration-second sec:duration-second min:duration-minute mins:duration-minute
    h:duration-hour hr:duration-hour hrs:duration-hour yr:duration-year yrs:duration-year ha:area-hectare
    m2:area-square-meter cm2:area-square-centimeter km2:area-square-kilometer m3:volume-cubic-meter
    cm3:volume-cubic-centimeter mph:speed-mile-per-hour kph:speed-kilometer-per-hour
    km/h:speed-kilometer-per-hour m/s:speed-meter-per-second hz:frequency-hertz khz:frequency-kilohertz
    mhz:frequency-megahertz ghz:frequency-gigahertz w:power-watt kw:power-kilowatt kwh:energy-kilowatt-hour
    mW:power-milliwatt MW:power-megawatt v:electric-volt ma:electric-milliampere ω:electric-ohm
    kb:digital-kilobyte mb:digital-megabyte gb:digital-gigabyte tb:digital-terabyte kcal:energy-kilocalorie
    mmhg:pressure-millimeter-ofhg hpa:pressure-hectopascal °:angle-degree,temperature-generic
    °c:temperature-celsius °f:temperature-fahrenheit %:concentr-percent ‰:concentr-permille
    мм:length-millimeter см:length-centimeter м:length-meter км:length-kilometer мг:mass-milligram
    г:mass-gram,duration-year кг:mass-kilogram мл:volume-milliliter л:volume-liter um:length-micrometer
""")
_CURRENCIES = parse_table("$:USD €:EUR £:GBP ¥:JPY,CNY ₹:INR ₽:RUB ₩:KRW ₺:TRY ₴:UAH ₪:ILS")
# What CLDR lacks. A language is given the English words too, since many borrow them.
_SIGNS = {
    "en": parse_table("""
        +:plus,positive −:minus,negative ±:plus_or_minus,plus_minus =:equals,equal,is_equal_to,equal_to
        <:less_than,is_less_than >:greater_than,more_than,is_greater_than ≤:less_than_or_equal_to
        ≥:greater_than_or_equal_to ×:times,by,x ÷:divided_by ^:to_the,to_the_power_of &:and @:at
        #:number,sharp,hash,hashtag,pound %:per_cent §:section -:to,through,minus,dash ::to ′:foot,feet
        /:over,slash,per,out_of,divided_by $:dollar,dollars £:pound,pounds ¢:cent,cents ¥:yen,yuan
        °c:degrees_centigrade,degrees_c °f:degrees_f mmol:millimole,millimoles ma:milliamp,milliamps
        ″:inch,inches mmhg:mm_hg kg:kilo,kilos bpm:beats_per_minute iu:international_units db:decibel,decibels
    """),
    "de": parse_table("&:und -:bis,zu ::zu ×:mal =:gleich /:pro,durch,zu §:paragraph,paragraf"),
    "es": parse_table("+:más &:y -:a ×:por /:por,sobre @:arroba"),
    "fr": parse_table("&:et -:à ×:fois /:par,sur %:pourcent @:arobase"),
    "it": parse_table("+:più &:e -:a ×:per /:su,al %:per_cento"),
    "nl": parse_table("&:en -:tot ×:keer"),
    "pt": parse_table("+:mais &:e -:a ×:vezes /:por @:arroba"),
    "ru": parse_table("+:плюс -:до ×:на /:на,в"),
    "ja": parse_table("+:プラス -:から $:ドル ¥:円"),
    "zh": parse_table("+:加,正 −:零下,减 -:到,至 ::比 ×:乘 ¥:元,块 %:百分之{}"),
}
_CENTS = {"£": ("pence", "p", "penny")}


@cache
def _locale(language: str | None) -> Locale | None:
    code = _CLDR_CODES.get(language or "", language)
    return Locale(code) if code and localedata.exists(code) else None


@cache
def _engine(language: str | None) -> "RbnfEngine | None":
    # It reads its rules as it loads, which transcribing should not wait for.
    from unicode_rbnf import RbnfEngine

    code = _CLDR_CODES.get(language or "", language)
    return RbnfEngine.for_language(code) if code in RbnfEngine.get_supported_languages() else None


def has_decimal_comma(language: str | None) -> bool:
    return (locale := _locale(language)) is not None and get_decimal_symbol(locale) == ","


@lru_cache(maxsize=20_000)
def _spelt(number: str, language: str | None, purpose: str = "CARDINAL") -> list[str]:
    """`number` in words, in each gender and case."""
    from unicode_rbnf.engine import FormatPurpose, RbnfError

    if (engine := _engine(language)) is None or len(number) > _MAX_DIGITS:
        return []
    try:
        result = engine.format_number(
            Decimal(number) if "." in number else int(number), FormatPurpose[purpose]
        )
    except (RbnfError, ValueError, RecursionError):  # The language has no rules for such a number.
        return []
    return [
        *dict.fromkeys(text.replace("-", " ") for text in [result.text, *result.text_by_ruleset.values()])
    ]


def _colloquial(texts: Iterable[str], language: str | None) -> Iterator[str]:
    """Adds "a hundred and five" to "one hundred five", and the like in other languages."""
    for text in texts:
        yield text
        if language == "en":
            with_and = re.sub(r"(?<=hundred) (?!thousand|\w+illion)", " and ", text)
            with_and = re.sub(r"(thousand|illion) (?!.*(hundred|thousand|illion))", r"\1 and ", with_and)
            yield from (re.sub(r"^one (?=hundred|thousand|\w+illion)", "a ", t) for t in (text, with_and))
            yield with_and
        else:
            yield re.sub(r"^ein(?=hundert|tausend)|^од\w+ (?=тысяч)", "", text)


def digit_by_digit(digits: str, language: str | None) -> Iterator[str]:
    yield " ".join(digits)
    names = [_spelt(digit, language) for digit in digits]
    if all(names):
        yield (text := " ".join(name[0] for name in names))
        # English and Chinese have two words for it.
        for zero in ["oh", "o"] if language == "en" else _spelt("0", language)[1:]:
            yield text.replace(_spelt("0", language)[0], zero)


def _in_pairs(number: str) -> Iterator[str]:
    """English for a year, a room or a flight: "nineteen oh five"."""
    head, tail = _spelt(number[:-2], "en")[0], _spelt(number[-2:], "en")[0]
    yield from (f"{head} {zero} {tail}" for zero in (("oh", "o", "zero") if number[-2] == "0" else ("",)))


def _decimals(number: str, language: str | None) -> Iterator[str]:
    whole, _, fraction = number.partition(".")
    digits = [*digit_by_digit(fraction, language)][1:]
    for text in _colloquial(_spelt(number, language), language):
        yield text
        if digits and text.endswith(digits[0]):
            endings = digits + _spelt(fraction, language)[: fraction[0] != "0"]
            yield from (text.removesuffix(digits[0]) + ending for ending in endings)
    if language == "en":
        if whole == "0":
            yield from (f"{zero} point {text}" for zero in ("", "oh", "nought") for text in digits)
        elif fraction == "5":
            yield from (f"{text} and a half" for text in [whole, *cardinals(whole, language)])


def cardinals(number: str, language: str | None) -> Iterator[str]:
    """The ways to say a quantity, given as digits with at most one point among them."""
    if "." in number:
        yield from _decimals(number, language)
        return
    yield from _colloquial(_spelt(number, language), language)
    if len(number) == 4 and language == "en" and number[1] != "0":
        hundreds, rest = _spelt(number[:2], "en")[0], _spelt(number[2:], "en")[0]
        yield from _colloquial([f"{hundreds} hundred {rest}".removesuffix(" zero")], language)


def labels(number: str, language: str | None) -> Iterator[str]:
    """The readings of a whole number that names something and is no quantity, such as a year or a code."""
    yield from digit_by_digit(number, language)
    if len(number) == 4:
        yield from _spelt(number, language, "YEAR")
    if len(number) in (3, 4) and language == "en" and not number.endswith("00"):
        yield from _in_pairs(number)


def ordinals(number: str, language: str | None) -> Iterator[str]:
    yield from _colloquial(_spelt(number, language, "ORDINAL"), language)
    if language == "en":
        suffix = {"1": "st", "2": "nd", "3": "rd"}.get(number[-1], "th") if number[-2:-1] != "1" else "th"
        yield number + suffix


def decades(number: str) -> Iterator[str]:
    """The ways to say "1990s" in English."""
    for text in [*cardinals(number, "en"), *labels(number, "en")]:
        yield re.sub("y$", "ie", text) + "s"


def fractions(numerator: str, denominator: str) -> Iterator[str]:
    """The ways to say a fraction in English."""
    names = {"2": ["half"], "4": ["quarter", "fourth"]}.get(denominator)
    for name in names or _spelt(denominator, "en", "ORDINAL"):
        if numerator == "1":
            yield from (f"{one} {name}" for one in ("one", "a", "an", "", "and a", "and one"))
        else:
            yield from (f"{word} {text} {name}s" for word in ("", "and") for text in _spelt(numerator, "en"))


def clock_times(hour: str, minute: str, language: str | None) -> Iterator[str]:
    yield from (f"{hour}{separator}{minute}" for separator in (":", ".", " ", "")[: 2 + len(hour)])
    hours = [hour, *_spelt(hour, language)]
    minutes = [minute, *_spelt(minute, language)]
    between = {"de": ["uhr"], "fr": ["heures", "heure", "h"], "es": ["y"], "it": ["e"], "pt": ["e"]}
    between |= {"nl": ["uur"], "zh": ["点"], "ja": ["時"]}
    for said in hours:
        if minute == "00":
            yield from (f"{said} {word}" for word in ["", *between.get(language or "", [])])
            yield from (f"{said} {word}" for word in ("o'clock", "hundred") if language == "en")
            continue
        for word in ["", *between.get(language or "", ["oh", "o", "zero"] if minute[0] == "0" else [])]:
            # "Twenty five" is not 20:05.
            if word or minute[0] != "0":
                yield from (f"{said} {word} {text}" for text in minutes)
                yield from (f"{said} {word} {text} 分" for text in minutes if language in ("zh", "ja"))
        if language == "en":
            past = {"15": ["quarter", "a quarter"], "30": ["half"]}.get(minute, []) + minutes
            yield from (f"{text} past {said}" for text in past)
    if language == "en" and minute == "45":
        yield from (f"{a} quarter to {_spelt(str(int(hour) % 12 + 1), 'en')[0]}" for a in ("", "a"))


@cache
def _patterns(symbol: str, language: str | None) -> list[str]:
    """The names of a unit or sign, each with `{}` where the number goes."""
    names = [name for code in ("en", language) for name in _SIGNS.get(code or "", {}).get(symbol, [])]
    if (locale := _locale(language)) is not None:
        for count in _COUNTS:
            for unit in _UNITS.get(symbol, []):
                with suppress(UnknownUnitError):
                    text = format_unit(count, unit, "long", locale=locale)
                    names += [re.sub(r"\d+([.,٫]\d)?", "{}", text, count=1)] * bool(re.search(r"\d", text))
            for code in _CURRENCIES.get(symbol, []):
                # No one says the country in "US dollars" or "dollars des États-Unis".
                name = get_currency_name(code, count, locale)
                names += [code, name, *(word for word in re.split(r"[\s-]", name) if _is_currency(word))]
    if symbol == "−" and (negative := _spelt("-5", language)):
        names.append(negative[0].removesuffix(_spelt("5", language)[0]))
    return [*dict.fromkeys(name if "{}" in name else f"{{}} {name}" for name in names)]


def _is_currency(word: str) -> bool:
    stems = (
        "dol|dól|eur|pound|pfund|livre|libra|pond|yen|yuan|rup|rub|won|lir|дол|фунт|руб|डॉलर|रुप|دولار|دلار"
    )
    return re.match(stems, word.lower()) is not None


def is_unit(symbol: str) -> bool:
    return symbol in _UNITS or (symbol.isalpha() and symbol in _SIGNS["en"])


def names_of(symbol: str, language: str | None) -> list[str]:
    """The names of a unit, a currency or another sign."""
    return [pattern.replace("{}", " ") for pattern in _patterns(symbol, language)]


@cache
def measures(language: str | None) -> frozenset[str]:
    """The words that make a quantity of the number before them."""
    symbols = [*_UNITS, *_CURRENCIES, "¢"]
    names = (name.lower().split() for symbol in symbols for name in names_of(symbol, language))
    return frozenset({*symbols, *(name[0] for name in names if name), "unit", "units"} - {"in"})


def amounts(number: str, symbol: str, language: str | None) -> Iterator[str]:
    """The ways to say a sum of money or a percentage, where the sign is not simply said after the number."""
    patterns = _patterns(symbol, language)
    for said in cardinals(number, language):
        yield from (pattern.replace("{}", said) for pattern in patterns if not pattern.startswith("{}"))
    whole, _, cents = number.partition(".")
    if len(cents) != 2 or symbol == "%":
        return
    names = _CENTS.get(symbol, ("cents", "cent", "centimes", "centavos", "céntimos"))
    conjunctions = ["", *(name.strip() for name in names_of("&", language))]
    for small in [str(int(cents)), *_spelt(cents, language)[:1]]:
        if whole == "0":
            yield from (f"{small} {name}" for name in (*names, "¢"))
            continue
        endings = [f"{word} {small} {name}" for word in conjunctions for name in ("", *names)]
        for large in [whole, *dict.fromkeys(cardinals(whole, language))][:8]:
            yield from (f"{pattern.replace('{}', large)} {end}" for pattern in patterns for end in endings)
