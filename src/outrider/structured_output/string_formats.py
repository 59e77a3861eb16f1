"""Regexes for the `format`s of JSON Schema that llguidance knows. Rare spellings are left out."""

_HEX = "[0-9A-Fa-f]"

_DAY_TO_28 = "(0[1-9]|1[0-9]|2[0-8])"
_MONTH_AND_DAY = f"(0[1-9]|1[0-2])-{_DAY_TO_28}|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_MULTIPLE_OF_4 = "(0[48]|[2468][048]|[13579][26])"
_LEAP_YEAR = f"([0-9]{{2}}{_MULTIPLE_OF_4}|{_MULTIPLE_OF_4}00)"
_DATE = f"([0-9]{{4}}-({_MONTH_AND_DAY})|{_LEAP_YEAR}-02-29)"
_HOUR_AND_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_HOUR_AND_MINUTE})"

_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_MAIL_WORD = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"


def _units(letters: str) -> str:
    """Return a regex for any run of these units of a duration, each after a number."""
    runs = [letters[start:end] for start in range(3) for end in range(start + 1, 4)]
    return f"({'|'.join(''.join(f'[0-9]+{unit}' for unit in run) for run in runs)})"


def _groups(least: int, most: int) -> str:
    """Return a regex for `least` to `most` groups of an IPv6 address, joined by colons."""
    some = f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{{max(least - 1, 0)},{most - 1}}})"
    return some + "?" * (not least) if most else ""


def _uri_character(more: str) -> str:
    return f"([A-Za-z0-9._~!$&'()*+,;={more}-]|%{_HEX}{{2}})"


_IPV6 = "|".join([_groups(8, 8), *(f"{_groups(n, n)}::{_groups(0, 7 - n)}" for n in range(8))])
_AUTHORITY = rf"({_uri_character(':')}*@)?({_uri_character('')}*|\[({_IPV6})\])(:[0-9]*)?"
_PATH, _QUERY = f"{_uri_character(':@/')}*", f"{_uri_character(':@/?')}*"
_AFTER_SCHEME = f"//{_AUTHORITY}(/{_PATH})?|/?({_uri_character(':@')}{_PATH})?"

FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P({_units('YMD')}(T{_units('HMS')})?|T{_units('HMS')}|[0-9]+W)",
    "hostname": _HOSTNAME,
    "email": rf"{_MAIL_WORD}(\.{_MAIL_WORD})*@{_HOSTNAME}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": _IPV6,
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:({_AFTER_SCHEME})(\?{_QUERY})?(#{_QUERY})?",
}
