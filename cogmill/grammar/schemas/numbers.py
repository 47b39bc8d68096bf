"""A schema's numbers, restated in the forms that llguidance holds an answer to correctly.

It reads a number as a 64-bit float, which past 15 digits may be the wrong one, and an integer's bound as a 64-bit
integer too. It admits 0 for a range that begins just above 0, and refuses 0.2 for one that ends at 0.25.
"""

from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal
from typing import Any

from cogmill.errors import brief
from cogmill.grammar.schemas.walk import scalars_in

_EXACT = 2**53  # up to here, a float holds every integer
_LARGEST = 2**63
_DIGITS, _DECIMALS = 15, 22  # a number with no more of either is read correctly
_BOUNDS = (("minimum", "exclusiveMinimum", 1), ("maximum", "exclusiveMaximum", -1))  # with the way into the range


def restate_numbers(node: dict[str, Any]) -> None:
    """Changes one schema in place, and only narrows it. Raises `ValueError` for what cannot be enforced."""
    for keyword in ("const", "enum"):
        for number in scalars_in(node.get(keyword)):
            if type(number) in (int, float) and not _is_safe(number):
                raise ValueError(f"{keyword} has {brief(number)}, which would be rounded; 15 digits are safe")
    for inclusive, exclusive, inward in _BOUNDS:
        bounds = [_inner(number, inward, excluded) for number, excluded in _given(node, inclusive, exclusive)]
        if not bounds:
            continue
        bound = max(bounds) if inward > 0 else min(bounds)
        node.pop(exclusive, None)
        node.pop(inclusive, None)
        shorter = _shorter(bound) if bound * inward < 0 and node.get("type") != "integer" else []
        if shorter and isinstance(node.setdefault("allOf", []), list):
            node["allOf"].append({"anyOf": [{inclusive: _for_json(bound)}, {"enum": shorter}]})
        else:
            node[inclusive] = _for_json(bound)


def _given(node: dict[str, Any], inclusive: str, exclusive: str) -> list[tuple[float, bool]]:
    """The bounds on one side, each with whether it is excluded. None, if llguidance should name one as malformed."""
    given: list[tuple[Any, bool]]
    if isinstance(node.get(exclusive), bool):  # as draft 4 and OpenAPI 3.0 write it
        given = [(node.get(inclusive), node[exclusive])]
    else:
        given = [(node[keyword], keyword == exclusive) for keyword in (inclusive, exclusive) if keyword in node]
    return given if all(type(number) in (int, float) for number, _ in given) else []


def _inner(number: float, inward: int, excluded: bool) -> Decimal:
    """The outermost number of the range that is read correctly. No reader's float rounds it to an excluded bound."""
    if number * inward >= _LARGEST // 10:
        raise ValueError(f"the bound {brief(number)} leaves only numbers beyond the limit of ±9e17")
    if abs(number) >= _LARGEST:  # a generator's way to say any number
        number, excluded = -inward * _LARGEST, True
    exact = Decimal(repr(number))
    step = Decimal(10) ** max(exact.adjusted() + 1 - _DIGITS, -_DECIMALS) if exact else Decimal(10) ** -_DECIMALS
    if abs(exact) < _EXACT:
        step = min(step, Decimal(1))
    elif Decimal(float(exact)) != exact:
        excluded = True
    bound = (exact / step).to_integral_value(ROUND_CEILING if inward > 0 else ROUND_FLOOR) * step
    if excluded and abs(bound - exact) < step / 2:
        bound += step * inward
    return bound


def _shorter(bound: Decimal) -> list[float]:
    """The numbers whose digits are the first of the bound's, from one decimal on."""
    text = f"{bound.normalize():f}"
    if "." not in text:
        return []
    return list(dict.fromkeys(float(text[:end]) for end in range(text.index(".") + 2, len(text))))


def _for_json(bound: Decimal) -> float:
    return int(bound) if bound == int(bound) else float(bound)


def _is_safe(number: float) -> bool:
    """Whether a constant would be written as the same number."""
    if isinstance(number, int) or abs(number) >= _EXACT:
        return abs(number) < _LARGEST and Decimal(float(number)) == Decimal(repr(number))
    # llguidance makes a float of the digits, and then scales it, so it rounds twice.
    mantissa, _, exponent = repr(number).partition("e")
    whole, _, decimals = mantissa.partition(".")
    digits, power = float(int(whole + decimals)), int(exponent or 0) - len(decimals)
    return number == digits / float(f"1e{-power}")
