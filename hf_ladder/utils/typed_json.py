"""Reading and writing JSON files, and checking their content against the type that the code declares for it."""

import json
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints, is_typeddict

#: What reading and checking JSON of the wrong form can raise.
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)

_fields_of = cache(get_type_hints)


def read_json(path: Path, most_mib: int = 16) -> Any:
    """Parse a file, unless it is too large. A stranger's could otherwise use up the memory."""
    if path.stat().st_size > most_mib << 20:
        raise ValueError(f"it is over {most_mib} MiB")
    return json.loads(path.read_bytes())


def write_json(path: Path, content: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def check_json(value: Any, expected: Any, name: str) -> None:
    """Raise a TypeError, KeyError or ValueError unless `value` is what the type hint `expected` describes.

    A TypedDict or a dataclass stands for an object with its keys, which may have other keys too.
    """
    container, inner = get_origin(expected), get_args(expected)
    if container is UnionType:
        _check_any_of(value, inner, name)
    elif is_typeddict(expected) or is_dataclass(expected):
        _require(value, dict, name)
        optional = getattr(expected, "__optional_keys__", ())
        for key, hint in _fields_of(expected).items():
            if key in value or key not in optional:
                check_json(value[key], hint, key)
    elif container is dict:
        _require(value, dict, name)
        for key, item in value.items():
            check_json(item, inner[1], key)
    elif container in (list, tuple):
        _require(value, list, name)
        for item in value:
            check_json(item, inner[0], name)
    else:
        _require(value, int | float if expected is float else expected, name)


def _check_any_of(value: object, options: tuple[object, ...], name: str) -> None:
    for option in options[:-1]:
        with suppress(TypeError):
            return check_json(value, option, name)
    return check_json(value, options[-1], name)


def _require(value: object, kind: type | UnionType, name: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} cannot be a {type(value).__name__}")
    if kind is not object and isinstance(value, int) and abs(value) >= 1 << 63:
        raise ValueError(f"{name} is absurdly large")
