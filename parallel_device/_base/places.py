"""Telling a local path from a URL, and keeping a URL's secrets out of what we say."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote, unquote

from parallel_device.errors import InvalidArgumentError

Place = str | bytes | os.PathLike[str] | os.PathLike[bytes]

_URL = re.compile(r"[\w+.:-]+://")
_FILE_URL = re.compile(r"(?:file|local):(?://([^/]*)|(?=/))(.*)", re.IGNORECASE | re.DOTALL)
_QUERY = re.compile(r"[?#]|;(?=\w+=)")
_HIDDEN = "***"


class NotLocalError(InvalidArgumentError, FileNotFoundError):
    """A URL where a local path is needed. It is a `FileNotFoundError` too, as in NumPy."""


def url_of(place: Place) -> str | None:
    """The URL of a store, or None if the place is in this machine's file system."""
    text = _text_of(place)
    return text if _URL.match(text) and not _FILE_URL.match(text) else None


def local_path(place: Place, *, is_read: bool = False) -> Path:
    """The path that a name or a `file:` URL means. Any other URL is refused."""
    found = _FILE_URL.fullmatch(text := _text_of(place))
    # pathlib drops the slash that tells a file URL's host from its first folder.
    if found and (isinstance(place, str | bytes) or found[1] is not None):
        return _path_in_url(text, found[1] or "", found[2])
    check_not_url(place, is_read=is_read)
    return Path(text).expanduser()


def check_not_url(place: Place, *, is_read: bool = False) -> None:
    """Refuse a URL, even one that pathlib has made a path of. What does exist may be read."""
    text = _text_of(place)
    if ":" not in text or (is_read and os.path.exists(place)):
        return
    if _URL.match(text):
        raise NotLocalError(f"This takes a local path, but got the URL {show_place(text)}.")
    for part in re.finditer(r"(?:^|/|::)\s*([\w+.-]+):/(/)?", text):
        if part[2] or (not text.startswith("./") and _is_protocol(part[1].lower())):
            raise NotLocalError(
                f'This path would lead to a local folder named "{part[1]}:". If it was a URL, '
                f'pathlib or os.path has changed it: pass the URL as text, "{part[1]}://...". '
                f'If that folder is meant, give a relative path as text that begins with "./".'
            )


def show_place(place: object) -> str:
    """A place as messages name it: a URL has neither its login nor its query."""
    scheme, separator, rest = str(place).partition("://")
    if not separator:
        return scheme
    login, rest = _split_login(rest)
    if _QUERY.search(login):  # Nothing says where a password ends and where the query begins.
        return f"{scheme}://{_HIDDEN}"
    query = _QUERY.search(rest)
    return f"{scheme}://{rest[: query.end()] + _HIDDEN if query else rest}"


def hide_secrets(text: str, url: str, values: Iterable[object]) -> str:
    """Another library's message, less the secrets of any URL in it, of `url`, and the `values`."""
    secrets = _secrets_in(url)
    for value in values:
        if not isinstance(value, int | float | None):
            plain = os.fsdecode(value) if isinstance(value, bytes) else str(value)
            secrets |= {plain.rstrip("/"), repr(value), *_secrets_in(plain)}
    forms = {f for s in secrets for f in (s, unquote(s), repr(s)[1:-1], *_escaped(s))} - {""}
    # A short one would also match inside ordinary words.
    patterns = [
        re.escape(form) if len(form) > 3 else rf"(?<![^\W_]){re.escape(form)}(?![^\W_])"
        for form in sorted(forms, key=len, reverse=True)
    ]
    text = text.replace(url.rstrip("/"), show_place(url.rstrip("/")))
    text = re.sub("|".join(patterns), _HIDDEN, text, flags=re.IGNORECASE) if patterns else text
    return re.sub(r"\w://[^\s'\"]+", lambda found: show_place(found[0]), text)


def _text_of(place: Place) -> str:
    """A place as text. For a cloud library's path that is its URL, and not its local cache."""
    is_url = isinstance(place, os.PathLike) and _URL.match(str(place))
    return str(place) if is_url else os.fsdecode(place)


def _path_in_url(url: str, host: str, path: str) -> Path:
    if host in (".", "..", "~"):
        path = host + path
    elif host.lower() not in ("", "localhost", "127.0.0.1", os.uname().nodename.lower()):
        raise NotLocalError(
            f"{show_place(url)} names another host. A file URL of this machine has three slashes, "
            f"as in file:///data/run. Give a relative path without file://."
        )
    if not path or re.search(r"\?[\w-]+=", path):
        raise NotLocalError(f"The file URL {show_place('file://' + path)} names no plain path.")
    literal = Path(path).expanduser()
    decoded = Path(unquote(path, errors="surrogateescape")).expanduser()
    # fsspec leaves escapes as they are, so what was written through it has them in its name.
    return literal if literal.exists() and not decoded.exists() else decoded


def _is_protocol(name: str) -> bool:
    import fsspec

    return name in fsspec.available_protocols() or name in fsspec.registry


def _split_login(rest: str) -> tuple[str, str]:
    """Split off a login. It ends at the last @, since people paste passwords unescaped."""
    if not re.match(r"[^/]*[:@]", rest):
        return "", rest
    login, _, rest = rest.rpartition("@")
    return login, rest


def _secrets_in(url: str) -> set[str]:
    """A URL's login and query, and their parts, since clients cut those up in their own ways."""
    login, rest = _split_login(url.partition("://")[2])
    query = "".join(_QUERY.split(rest, maxsplit=1)[1:])
    if _QUERY.search(login):
        login += f"@{rest}"
    values = [pair.partition("=")[2] or pair for pair in re.split("[&;#]", query)]
    return {login, query, *values, *re.split("[/:@?#&;=]", "/".join([login, *values]))}


def _escaped(text: str) -> list[str]:
    return [quote(text, safe, errors="replace") for safe in ("", "/")]
