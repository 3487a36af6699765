"""Turns a flag's text into its value, or says what it must be."""

import argparse
import contextlib
import json
import re
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from urllib.parse import urlsplit


def integer(least: int, most: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if re.fullmatch(r"[0-9]+(\.[0-9]+)?([eE][0-9]{1,2})?", text):
            number = Decimal(text)
            if least <= number <= most and number == int(number):
                return int(number)
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")

    return convert


def matching(pattern: str, wanted: str) -> Callable[[str], str]:
    def convert(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise argparse.ArgumentTypeError(f"must be {wanted}")  # with no echo: it may be the key
        return text

    return convert


def number(least: float, most: float) -> Callable[[str], float]:
    def convert(text: str) -> float:
        with contextlib.suppress(ValueError):
            if least <= float(text) <= most:
                return float(text)
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from {least:g} to {most:g}")

    return convert


def one_of(*names: str) -> Callable[[str], str]:
    return matching("|".join(names), f"one of {', '.join(names)}")


def server_url(text: str) -> str:
    url = text if "://" in text else f"http://{text}"
    with contextlib.suppress(ValueError):  # a bad port or host name
        parts = urlsplit(url)
        plain = re.fullmatch(r"https?://[!-~]+", url) and not set(url) & set("@?#")
        if plain and parts.port != 0 and (parts.hostname or "").encode("idna"):
            return url
    raise argparse.ArgumentTypeError("must be a server's address, such as http://127.0.0.1:8000")


def origins(text: str) -> tuple[str, ...]:
    """Spelled as a browser sends them: in lower case, with no default port and no last slash."""
    found = []
    for entry in filter(None, map(str.strip, text.lower().split(","))):
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?/?", entry):
            raise argparse.ArgumentTypeError(f"{entry!r} is not * or an origin, such as https://example.com")
        found.append(re.sub(r"^(http:.*):80$|^(https:.*):443$", r"\1\2", entry.removesuffix("/")))
    return tuple(found)


def new_file(*suffixes: str) -> Callable[[str], Path]:
    def convert(text: str) -> Path:
        path = Path(text)
        if suffixes and path.suffix.lower() not in suffixes:
            raise argparse.ArgumentTypeError(f"{text!r} must end in one of {', '.join(suffixes)}")
        if path.is_dir() or not path.parent.is_dir():
            raise argparse.ArgumentTypeError(f"{text!r} must name a file in a folder that exists")
        return path

    return convert


api_key = matching(r"[!-~]+", "printable ASCII with no spaces, and not empty")
_MAX_KEY_FILE_BYTES = 1 << 16


def key_from_file(path: str) -> str:
    """Accepts what editors and shells add: a line end and, on Windows, a byte-order mark or UTF-16."""
    try:
        with open(path, "rb") as file:
            content = file.read(_MAX_KEY_FILE_BYTES + 1)
        if len(content) > _MAX_KEY_FILE_BYTES:
            raise argparse.ArgumentTypeError(f"must have at most {_MAX_KEY_FILE_BYTES} bytes")
        return api_key(content.decode(json.detect_encoding(content), errors="replace").strip())
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read the file: {error.strerror}") from None
    except argparse.ArgumentTypeError as error:
        raise argparse.ArgumentTypeError(f"the file must hold the key alone, which {error}") from None


def tile(text: str) -> tuple[int, int]:
    rows, *keys = re.split("[x,]", text.lower(), maxsplit=1)
    side = integer(1, 1 << 20)
    return side(rows), side(keys[0] if keys else rows)
