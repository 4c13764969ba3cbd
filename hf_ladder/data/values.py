"""The values in a record: making them plain, writing them as text, and telling metadata from content."""

import json
import math
import re
from collections.abc import Mapping
from datetime import date, time, timedelta
from functools import lru_cache
from numbers import Number
from typing import Any

from hf_ladder.errors import LadderError

#: A field is metadata if its name starts with one of the first words, or ends with one of the second.
_FIRST_WORDS = re.compile(r"meta|metadata|rejected|is|has|num|unnamed")
_LAST_WORDS = re.compile(
    r"(id|uid|uuid|idx|index|hash|url|uri|link|path|filename|repo|name|title|author|annotator|generator|dataset|subset"
    r"|split|version|licen[cs]e|copyright|language|lang|locale|country|date|time|timestamp|year|added|created|updated"
    r"|at|category|categorie|type|kind|domain|genre|tag|keyword|level|difficulty|quality|score|rating|weight|count"
    r"|length|attribute|moderation|meta|metadata|rejected)s?"
)
#: Names that end with one of these are given to content too, so such a field is metadata only if it has few words.
_DOUBTFUL_WORDS, _FEW_WORDS = re.compile(r"(source|origin|file|model|task|topic|subject|state|header|label)s?"), 8
#: Such as an id, a code or a class. A sentence has spaces or ends in a stop, or is in a script that needs neither.
_LABEL = re.compile(r"[!-~]*[\w/=]", re.ASCII)


def plain(value: Any) -> Any:
    """The value as JSON would hold it: arrays are lists, and NaN, which tables put in empty cells, is None."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [item if type(item) is int else plain(item) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value


def is_empty(value: object) -> bool:
    """Whether there is nothing in it. Zero and False are something."""
    return value is None or (isinstance(value, str | list | dict) and not value)


def as_text(value: object) -> str:
    """Text as it is, and anything else as JSON."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bool | int | float | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def parsed(value: Any, name: str) -> Any:
    """The value of a field that holds lists or objects, which tables often store as JSON text."""
    try:
        return plain(json.loads(value)) if isinstance(value, str) else value
    except ValueError as error:
        raise LadderError(f"A record's {name!r} is not JSON: {error}.") from None


def is_named_metadata(name: str, value: object) -> bool:
    first, last = _outer_words(name)
    if _DOUBTFUL_WORDS.fullmatch(last):
        return not isinstance(value, str) or len(value.split()) <= _FEW_WORDS
    return not name.strip() or bool(_FIRST_WORDS.fullmatch(first) or _LAST_WORDS.fullmatch(last))


@lru_cache
def _outer_words(name: str) -> tuple[str, str]:
    """The first and the last word of a name such as `prompt_id` or `promptId`."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()) or [""]
    return words[0], words[-1]


def is_metadata(name: str, value: object) -> bool:
    """Whether a field has the name of metadata, or holds nothing but numbers, dates and labels."""
    if is_empty(value) or is_named_metadata(name, value):
        return True
    if isinstance(value, dict):
        return all(is_metadata(str(key), item) for key, item in value.items())
    if isinstance(value, list):
        return all(is_metadata(name, item) for item in value)
    if isinstance(value, str):
        return not value.strip() or bool(_LABEL.fullmatch(value.strip()))
    return isinstance(value, Number | date | time | timedelta)


def unused(what: str, name: str, use: str = "answer") -> LadderError:
    """The error for a part of a record that would be dropped. `use` is a part that it might be."""
    return LadderError(
        f"{what} To use it, say what it is, as in read_as={{{name!r}: {use!r}}} or --read-as {name}={use}. "
        f"To leave it out, give read_as={{{name!r}: 'ignore'}} or --read-as {name}=ignore."
    )
