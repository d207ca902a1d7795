"""Classifies the words that follow a value: a scale factor, a unit, or text that changes the value."""

import re
from collections.abc import Sequence
from fractions import Fraction

SCALE_FACTORS = {
    "percent": Fraction(1, 100),
    "dozen": Fraction(12),
    "hundred": Fraction(10**2),
    "thousand": Fraction(10**3),
    "lakh": Fraction(10**5),
    "million": Fraction(10**6),
    "crore": Fraction(10**7),
    "billion": Fraction(10**9),
    "trillion": Fraction(10**12),
}
CURRENCY_SIGNS = {"\\$": "dollar", "€": "euro", "£": "pound", "¥": "yen", "₹": "rupee"}
# Outside `\text`, any other run of one or two letters is a product of variables, as in `2mg`.
SHORT_UNITS = frozenset(["cm", "km", "mm", "kg", "ft", "ml", "mL", "lb", "oz", "hr", "sq"])

# Words with which a phrase states another value than the number in it, or several.
MODIFIERS = frozenset(
    """not no never or and nor but than more less fewer least most over under above below plus minus negative
    times twice half halves squared cubed factorial root power powers wrong incorrect false except
    excluding to of if unless maybe perhaps possibly third thirds quarter quarters ones tens dozens hundreds
    thousands percents lakhs crores is was has as this thus onwards upwards googol myriad
    one two three four five six seven eight nine ten eleven twelve
    """.split()  # noqa: SIM905
)
# Number words by their suffix, such as "twenty", "quadrillion" and "sixteenths".
_NUMBER_WORD = re.compile(
    r"(?:twen|thir|for|fif|six|seven|eigh|nine)ty|.*(?:teen|illions?)"
    r"|.*(?:four|fif|six|seven|eigh|nin|ten|eleven|twelf|teen|tie|hundred|thousand|illion)ths?"
)

# The canonical name of each unit is followed by its other spellings. Plurals in "s" are derived.
_UNIT_SPELLINGS = """
    m meter metre; cm centimeter centimetre; mm millimeter millimetre; km kilometer kilometre; dm; nm;
    in inch inches; ft foot feet; yd yard; mi mile; acre; ha hectare; unit; mph; kph kmph; rpm; am AM; pm PM;
    g gram gm; kg kilogram; mg milligram; pound lb; oz ounce; ton; tonne;
    L l liter litre; mL ml milliliter millilitre; gal gallon; quart; pint; cup;
    s second sec; ms millisecond; min minute; h hour hr; day; week; month; year yr;
    degree deg; rad radian; C celsius; F fahrenheit; K kelvin;
    N newton; J joule; kJ; W watt; kW; V volt; A ampere amp; ohm; Hz hertz; Pa pascal; kPa; mol mole; eV;
    dollar usd; cent; euro; yen; yuan; rupee; person people; child children; man men; woman women;
    fish; sheep; tooth teeth; mouse mice; goose geese; die dice; deer
"""
_CANONICAL_UNITS = {
    spelling: entry.split()[0] for entry in _UNIT_SPELLINGS.split(";") for spelling in entry.split()
}
_COMPOUND_UNITS = {"mph": [("mi", 1), ("h", -1)], "kph": [("km", 1), ("h", -1)]}
_EXPONENT_WORDS = {"square": 2, "sq": 2, "cubic": 3, "cu": 3}
_EXPONENT_SUFFIXES = {"squared": 2, "cubed": 3}
_MAX_NOUN_PHRASE_WORDS = 3
# Without a plural ending, only a list tells a noun from a word such as "smaller" or "grand".
_COUNTED_NOUNS = ("way", "solution", "point", "value", "integer", "number", "time", "step", "piece")

Unit = tuple[tuple[str, int], ...]  # Canonical names with their exponents, in the written order.


def get_canonical_unit(word: str) -> str | None:
    """Case matters in symbols of one or two letters, where it separates milli from mega."""
    if len(word) <= 2:
        return _CANONICAL_UNITS.get(word)
    singular = word.lower().removesuffix("s")
    return _CANONICAL_UNITS.get(word) or _CANONICAL_UNITS.get(word.lower()) or _CANONICAL_UNITS.get(singular)


def parse_unit(words: Sequence[str], allow_singular: bool = False) -> Unit | None:
    """Return the unit that `words` spell, or None if they may change the value before them.

    A unit consists of known units, or is a short phrase with a plural noun, such as "red marbles". `words`
    may include "/", and exponents such as "^-2". `allow_singular` is for the value 1, as in "1 solution".
    """
    if list(words) == ["times"]:  # Without a second factor, it is a count.
        return (("time", 1),)
    factors: list[tuple[str, int]] = []
    sign = 1
    exponent = 1
    has_noun = False
    has_unknown_word = False
    for index, word in enumerate(words):
        lowercase = word.lower()
        # These do not change the value in "cups of flour" and "more apples".
        is_qualifier = (lowercase == "of" and has_noun and factors) or (
            lowercase in ("more", "fewer") and index == 0
        )
        if is_qualifier and index + 1 < len(words):
            if lowercase != "of":
                factors.append((lowercase, 1))
        elif lowercase in ("/", "per"):
            sign = -1
        elif lowercase in _EXPONENT_WORDS:
            exponent = _EXPONENT_WORDS[lowercase]
        elif factors and (word.startswith("^") or lowercase in _EXPONENT_SUFFIXES):
            name, base_exponent = factors.pop()
            factors.append((name, base_exponent * (_EXPONENT_SUFFIXES.get(lowercase) or int(word[1:]))))
        elif lowercase in MODIFIERS or lowercase in SCALE_FACTORS or _NUMBER_WORD.fullmatch(lowercase):
            return None
        else:
            canonical = get_canonical_unit(word)
            if canonical is None and not re.fullmatch(r"[a-z]{3,}", lowercase):
                return None
            has_noun |= canonical is not None or lowercase.endswith("s")
            has_noun |= allow_singular and lowercase in _COUNTED_NOUNS
            has_unknown_word |= canonical is None
            name = canonical or lowercase.removesuffix("s")
            for base_name, base_exponent in _COMPOUND_UNITS.get(name, [(name, 1)]):
                factors.append((base_name, base_exponent * sign * exponent))
            exponent = 1
    if not has_noun or exponent != 1 or (has_unknown_word and len(factors) > _MAX_NOUN_PHRASE_WORDS):
        return None
    return tuple(factors)
