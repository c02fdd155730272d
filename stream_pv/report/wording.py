"""How numbers are written on the page."""

import math

UNDEFINED = "undefined"


def percent(share: float | None) -> str:
    """
    >>> percent(0.05), percent(0.12345), percent(0.99999), percent(None)
    ('5%', '12.3%', '99.999%', 'undefined')
    """
    if share is None:
        return UNDEFINED
    return f"{100 * share:.3g}%" if share < 0.999 else f"{100 * share:.6g}%"


def area(value: float | None) -> str:
    return UNDEFINED if value is None else f"{value:.4f}"


def amount(weight: float) -> str:
    return f"{weight:,.0f}" if weight >= 100 else f"{weight:.3g}"


def score(value: float) -> str:
    """Four digits, counted past any leading nines, since probabilities crowd up against 1.

    >>> score(0.123456), score(0.999991234), score(123456.7)
    ('0.1235', '0.999991234', '123457')
    """
    if 0.9 < value < 1:
        return f"{value:.{min(16, 4 + int(-math.log10(1 - value)))}g}"
    return f"{value:.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"
