"""Keeps credentials out of messages."""

import os
import re
from urllib.parse import unquote

_USER = re.compile(r"(?<=://)(?!/).*@")  # A password may hold any character, so up to the last @.
_SECRET_VARIABLE = re.compile(r"SECRET|TOKEN|PASSWORD|(ACCESS|ACCOUNT|S3)_KEY|CONNECTION_STRING")
_SHORTEST = 4  # Hiding a shorter text would garble the rest.


def public(url: str) -> str:
    """A URL without its user, password and query."""
    return _USER.sub("", url).partition("?")[0]


def scrub(text: str, url: str) -> str:
    """A library's message, without the credentials of the URL and of the environment."""
    secrets = [value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)]
    if user := _USER.search(url):
        secrets += [user[0], *re.split(r"[:/@]", user[0])]
    query = _USER.sub("", url).partition("?")[2]
    secrets += [pair.partition("=")[2] or pair for pair in query.split("&")]
    for secret in sorted({*secrets, *map(unquote, secrets)}, key=len, reverse=True):
        if len(secret) >= _SHORTEST:
            text = re.sub(re.escape(secret), "***", text, flags=re.IGNORECASE)
    return re.sub(r"(?<=://)[^\s/]*@|\?\S*=[^\s'\"]*", "", text)
