"""Builds terminals, in llguidance's Lark, for bounded numbers and for strings without escapes."""

import math
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import NamedTuple

from localspec.text.tools.call_format import escaped
from localspec.text.tools.json_schema import LOWER_BOUNDS, UPPER_BOUNDS
from localspec.text.tools.schema import AllOf

ANY_TEXT = "/(?s:.*)/"
# A double has no more digits before its point.
_NATURAL = "(0|[1-9][0-9]{0,308})"
_FRACTION = r"(\.[0-9]{1,400})?"
NUMBER = f"/-?{_NATURAL}{_FRACTION}([eE][+-]?[0-9]{{1,3}})?/"

_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"([0-9]{{4}}-{_DAY}|{_LEAP_YEAR}-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]{{1,9}})?([zZ]|[+-]{_MINUTE})"
_CLOCK = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_CALENDAR = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_MAILBOX = r"[A-Za-z0-9!#$%&'*+\/=?^_`{|}~-]+"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_URI_PART = rf"([A-Za-z0-9._~!$&'()*+,;=:@\/?-]|%{_HEX}{{2}})*"


def _groups(least: int, most: int) -> str:
    """A pattern for so many groups of an IPv6 address."""
    if not most:
        return ""
    group = f"{_HEX}{{1,4}}"
    return f"({group}(:{group}){{{max(least - 1, 0)},{most - 1}}}){'' if least else '?'}"


# llguidance has these only inside JSON's quotation marks.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": f"P({_CALENDAR}({_CLOCK})?|{_CLOCK}|[0-9]+W)",
    "hostname": _HOST,
    "email": rf"{_MAILBOX}(\.{_MAILBOX})*@{_HOST}",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": "|".join([_groups(8, 8), *(f"{_groups(n, n)}::{_groups(0, 7 - n)}" for n in range(8))]),
    "uri": f"[A-Za-z][A-Za-z0-9+.-]*:{_URI_PART}(#{_URI_PART})?",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}


def literal(text: str) -> str:
    return f"/{escaped(text)}/" if text else '""'


class Bound(NamedTuple):
    """A limit on a number. Of two lower limits, the tighter is the greater."""

    value: Decimal
    exclusive: bool = False


_ZERO, _ABOVE_ZERO = Bound(Decimal(0)), Bound(Decimal(0), exclusive=True)


def bounds(parts: AllOf, step: Decimal | None = None) -> tuple[Bound | None, Bound | None]:
    """The tightest lower and upper bound. With a `step`, they move inwards to its multiples."""

    def highest(keywords: tuple[str, str], sign: int) -> Bound | None:
        found = [
            Bound(sign * Decimal(str(value)), keyword == keywords[1])
            for keyword in keywords
            for value in parts.each(keyword)
        ]
        if not found:
            return None
        value, exclusive = max(found)
        if step:
            count = math.floor(value / step) + 1 if exclusive else math.ceil(value / step)
            value, exclusive = count * step, False
        return Bound(sign * value, exclusive)

    return highest(LOWER_BOUNDS, 1), highest(UPPER_BOUNDS, -1)


def numbers(low: Bound | None, high: Bound | None, whole: bool) -> str | None:
    """A terminal for the numbers within the bounds, exact at any size. None if there are none."""
    below = [bound and Bound(-bound.value, bound.exclusive) for bound in (high, low)]
    positive = _magnitudes(max(low or _ZERO, _ZERO), high, whole)
    negative = _magnitudes(max(below[0] or _ABOVE_ZERO, _ABOVE_ZERO), below[1], whole)
    return " | ".join(filter(None, (positive, negative and f'"-" {negative}'))) or None


def text_limits(parts: AllOf, formats: Sequence[str]) -> Iterator[tuple[str, str]]:
    """For each limit on a string, its name and the terminal for the raw text that keeps to it."""
    least, most = parts.counts("Length")
    if least or most is not None:
        yield "its length", f"/(?s:.){{{least},{'' if most is None else most}}}/"
    for name in formats:
        yield f"the format {name}", f"/{_FORMATS[name]}/"
    for pattern in parts.each("pattern"):
        yield f"the pattern {pattern!r:.80}", containing(pattern)


def before(delimiter: str) -> str:
    """A terminal for text without the delimiter, whose first character must not recur inside it.

    With a negation, llguidance would count through a string's whole limit to see that it has ended.
    """
    first = escaped(delimiter[0])
    starts = [(escaped(delimiter[:at]), escaped(delimiter[at])) for at in range(1, len(delimiter))]
    begun = "|".join(start for start, following in starts if following != first)
    broken = "|".join(f"{start}[^{following}{first}]" for start, following in starts)
    return f"/([^{first}]|({begun})*({broken}))*({begun})*/"


def containing(pattern: str) -> str:
    """A terminal for text that contains a schema's pattern. llguidance matches only whole texts."""
    import llguidance

    branches, depth = [""], 0
    for part in re.findall(r"\\.|\[(?:\\.|[^\]\\])*\]|.", pattern, re.DOTALL):
        depth += (part == "(") - (part == ")")
        if part == "|" and not depth:
            branches.append("")
        else:
            branches[-1] += part
    whole = []
    for branch in branches:
        branch = branch[1:] if branch.startswith("^") else f"(?s:.*){branch}"
        anchored = re.search(r"(?<!\\)(\\\\)*\$\Z", branch)
        whole.append(branch[:-1] if anchored else f"{branch}(?s:.*)")
    return f"/({llguidance.regex_to_lark('|'.join(whole), 'dw')})/"


def _magnitudes(low: Bound, high: Bound | None, whole: bool) -> str | None:
    """A terminal for unsigned numbers. It allows an exponent only if that cannot break a bound."""
    if high and (low.value, low.exclusive or high.exclusive) > (high.value, False):
        return None
    terms = [f"/{_NATURAL}{'' if whole else _FRACTION}/"]
    terms += [_up_to(high)] if high else []
    terms += [f"~{_up_to(Bound(low.value, not low.exclusive))}"] if low != _ZERO else []
    choices = [f"({' & '.join(terms)})"]
    if not whole and not low.value and (not high or high.value >= 1):
        choices.append(f"/[1-9]{_FRACTION}[eE]-0?[1-9][0-9]?/")
    if not whole and not high and low.value < 1:
        choices.append(rf"/[1-9]{_FRACTION}[eE]\+?[0-9]{{1,2}}/")
    return f"({' | '.join(choices)})"


def _up_to(limit: Bound) -> str:
    """A terminal for unsigned numbers up to the limit: with fewer digits, or a smaller digit."""
    whole, _, fraction = f"{limit.value.copy_abs():f}".partition(".")
    fraction, rest = fraction.rstrip("0"), r"(\.[0-9]*)?"
    choices = [f"[0-9]{{0,{len(whole) - 1}}}{rest}"]
    for at, digit in enumerate(whole):
        if digit != "0":
            choices.append(f"{whole[:at]}[0-{int(digit) - 1}][0-9]{{{len(whole) - at - 1}}}{rest}")
    for at, digit in enumerate(fraction):
        choices.append(rf"{whole}\.{fraction[:at]}" if at else whole)
        if digit != "0":
            choices.append(rf"{whole}\.{fraction[:at]}[0-{int(digit) - 1}][0-9]*")
    if not limit.exclusive:
        choices.append(rf"{whole}\.{fraction}0*" if fraction else rf"{whole}(\.0*)?")
    return f"/{'|'.join(choices)}/"
