"""Text on its way to a file, a console or a tracker: without credentials or escape codes.

Nothing that the policy reads or answers passes through here, except the text of an exception.
"""

import html
import json
import os
import re
from functools import lru_cache
from typing import Any
from urllib.parse import quote, quote_plus

HIDDEN = "[hidden]"
_URL_PART = r"[^/\s\\\"'<>?#]"
# Over HTTP a login without a password is a token. Elsewhere it is a name, as in ssh://git@host.
_LOGIN = re.compile(
    rf"(?:(?<=http://)|(?<=https://)|(?<=://)(?=[^/\s@]{{0,500}}:)){_URL_PART}{{1,500}}(?=@)"
)
_CREDENTIAL_NAME = (
    r"(?:x[_-])?api[_-]?key|(?:access|auth|api|refresh)[_-]?token|(?:client[_-])?secret|password"
    r"|secret[_-](?:access[_-])?key|private[_-]key|authorization"
)
_VALUE = r"=)[^&#\s\\\"'<>,)]+"
_ANY_PARAMETER = re.compile(rf"([?&][\w.%-]{{1,80}}{_VALUE}")
_SECRET_PARAMETER = re.compile(rf"(?i)([?&](?:amp;)?(?:{_CREDENTIAL_NAME}){_VALUE}")
_BEARER = re.compile(r"([Bb]earer )(?=[A-Za-z._~+/=-]*\d)[\w.~+/=-]{8,}")
_ANY_BEARER = re.compile(r"([Bb]earer )[\w.~+/=-]{8,}")
_SECRET_FIELD = re.compile(rf"(?i)(?:.*[_-])?(?:{_CREDENTIAL_NAME})")
_SECRET_VARIABLE = re.compile(
    r"(?i)((^|_)(KEY|TOKEN|SECRET)|PASSWORD|PASSWD)($|_(?!(PATH|FILE|DIR)$))"
)
_KEY_OF_DATA = re.compile(r"(?i)(SORT|PARTITION|PRIMARY|GROUP|CACHE|PUBLIC)_KEY$")
_SHORTEST_SECRET = 12
"""A shorter value, such as `none`, would be found in ordinary text."""
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_named_variables: set[str] = set()


def note_secret_variable(name: str) -> None:
    """The user has said that this environment variable holds a key, whatever it is called."""
    _named_variables.add(name)


def hide_credentials(text: str) -> str:
    """Hide the environment's keys, bearer tokens, and URLs' passwords and key parameters.

    Other text stays as it is, and JSON stays valid.
    """
    for name in [*filter(_SECRET_VARIABLE.search, os.environ), *_named_variables]:
        for spelling in _spellings(name, os.environ.get(name, "").strip()):
            text = text.replace(spelling, HIDDEN)
    text = _BEARER.sub(rf"\1{HIDDEN}", _SECRET_PARAMETER.sub(rf"\1{HIDDEN}", text))
    return _LOGIN.sub(HIDDEN, text) if "://" in text else text


def hide_secrets(text: str) -> str:
    """For an error or a setting, where any value in a URL's query may be a signature or a key."""
    for pattern in (_ANY_PARAMETER, _ANY_BEARER):
        text = pattern.sub(rf"\1{HIDDEN}", text)
    return hide_credentials(text)


def hide_secret_fields(value: Any) -> Any:
    """JSON without the text under names such as `api_key` and `password`."""
    if isinstance(value, list):
        return list(map(hide_secret_fields, value))
    if not isinstance(value, dict):
        return value
    return {
        name: HIDDEN
        if isinstance(item, str) and _SECRET_FIELD.fullmatch(str(name))
        else hide_secret_fields(item)
        for name, item in value.items()
    }


@lru_cache(256)
def _spellings(name: str, secret: str) -> list[str]:
    """As it is, in a URL or a page, and escaped as in a tool's JSON within an episode's JSON."""
    if len(secret) < _SHORTEST_SECRET or _KEY_OF_DATA.search(name):
        return []
    found = {secret, quote(secret, safe=""), quote(secret), quote_plus(secret), html.escape(secret)}
    for _ in range(3):
        found |= {escaped[1:-1] for text in found for escaped in _quoted(text)}
    return sorted(found, key=len, reverse=True)


def _quoted(text: str) -> list[str]:
    return [repr(text), json.dumps(text), json.dumps(text, ensure_ascii=False)]


def printable(text: str) -> str:
    """For a console: without credentials, and with the control characters spelled out."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], hide_credentials(text))
