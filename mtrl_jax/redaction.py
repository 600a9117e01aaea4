"""Text on its way to a prompt, a file or a console: without secrets, and without escape codes."""

import os
import re

HIDDEN = "[hidden]"
_LOGIN = re.compile(r"(?<=://)[^/\s\\\"'<>?#]{1,500}(?=@)")
_VALUE = r"=)[^&#\s\\\"'<>,)]+"
_ANY_PARAMETER = re.compile(rf"([?&][\w.%-]{{1,80}}{_VALUE}")
_SECRET_PARAMETER = re.compile(
    rf"(?i)([?&](?:api[_-]?key|(?:access|auth|api)[_-]?token|(?:client[_-])?secret|password){_VALUE}"
)
_BEARER = re.compile(r"(?i)(\bbearer )[\w.~+/=-]{8,}")
_SECRET_VARIABLE = re.compile(r"(?i)(^|_)(KEY|TOKEN|SECRET|PASSWORD)($|_)")
_SHORTEST_SECRET = 12
"""A shorter value, such as `none`, would be found in ordinary text."""
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def hide_secrets(text: str, is_data: bool = False) -> str:
    """Hide URLs' logins and query values, bearer tokens, and the keys in the environment.

    In data that a task may need, such as a tool's result, only the parameters that are named
    like a credential are hidden.
    """
    for name in filter(_SECRET_VARIABLE.search, os.environ):
        if len(secret := os.environ[name].strip()) >= _SHORTEST_SECRET:
            text = text.replace(secret, HIDDEN)
    for pattern in (_SECRET_PARAMETER,) if is_data else (_ANY_PARAMETER, _BEARER):
        text = pattern.sub(rf"\1{HIDDEN}", text)
    return _LOGIN.sub(HIDDEN, text)


def printable(text: str) -> str:
    """Control characters spelled out, since a console would obey them."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)
