"""Numbers as spreadsheets print them: decimal commas, grouped thousands, per cent signs."""

import re

from stream_pv.records.refusals import BadValue, shown


def _pattern(mark: str, other: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:[{other} '\u00a0\u202f\u2019]\d{{3}})+"
    return re.compile(
        rf"([-+\u2212]?)({grouped}|\d+|(?=[{mark}]\d))(?:[{mark}](\d+))?"
        r"([eE][-+]?\d+|[ \u00a0\u202f]?%)?",
        re.ASCII,
    )


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_OTHER = {".": ",", ",": "."}
_EITHER_WAY = re.compile(r"[-+\u2212]?[1-9]\d{0,2}([.,])\d{3}(?!\d|[.,])", re.ASCII)
_FORMATTING = ",%'\u00a0\u202f\u2019\u2212"
_SPACED_GROUP = re.compile(r" \d{3}")


class NumberFormat:
    """Learns one file's decimal mark, and rewrites its numbers plainly.

    "1,234" is read as a decimal only where the file supports that, and is never guessed to be
    a thousand.

    >>> list(map(NumberFormat(";").plain, ["0,93", "1.234,5", "12 %", "high"]))
    ['0.93', '1234.5', '12.0e-2', 'high']
    """

    def __init__(self, delimiter: str) -> None:
        self._usual = {".", ","} if delimiter == ";" else {"."}
        self._seen: set[str] = set()

    def is_plain(self, cells: list[str]) -> bool:
        """Whether the cells can be read as they are."""
        text = "\n".join(cells)
        return not (
            any(character in text for character in _FORMATTING)
            or _SPACED_GROUP.search(text)
            or ("," in self._seen and "." in text)
        )

    def observe(self, cells: list[str]) -> None:
        """Note each decimal mark that some cell leaves no doubt about."""
        for mark in _PATTERNS.keys() - self._seen:
            matches = map(_PATTERNS[mark].fullmatch, (cell for cell in cells if mark in cell))
            if any(match and not _EITHER_WAY.match(match[0]) for match in matches):
                self._seen.add(mark)

    def plain(self, cell: str) -> str:
        """The number with a decimal point and nothing else. Other text is left as it is."""
        mark = "," if cell.rfind(",") > cell.rfind(".") else "."
        match = _PATTERNS[mark].fullmatch(cell) or _PATTERNS[_OTHER[mark]].fullmatch(cell)
        if not match:
            return cell
        if _EITHER_WAY.match(cell) and (
            _OTHER[mark] in self._seen or mark not in self._seen | self._usual
        ):
            raise BadValue(
                f"{shown(cell)} is ambiguous: its {shown(mark)} may mark decimals or thousands;"
                " save the file with one decimal mark and no thousands separators"
            )
        sign, whole, fraction, suffix = match.groups("")
        if not whole.isdigit():
            whole = "".join(filter(str.isdigit, whole))
        exponent = "e-2" if suffix.endswith("%") else suffix
        return f"{'' if sign in '+' else '-'}{whole or 0}.{fraction or 0}{exponent}"
