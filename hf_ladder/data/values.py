"""The values in a record: making them plain, writing them as text, and telling metadata from content."""

import json
import math
import re
from collections.abc import Mapping
from enum import IntEnum
from functools import lru_cache
from typing import Any

from hf_ladder.errors import LadderError


class Beside(IntEnum):
    """What a field stands beside. The less that is, the more likely the field belongs to it."""

    #: A whole text or chat.
    DOCUMENT = 0
    #: A prompt and its answer, so the field may be the task's input.
    EXCHANGE = 1
    #: A prompt alone, so the field may be its answer.
    PROMPT = 2


#: Words that say which record it is, and words that say where it is from.
_IDENTITY = "id|uid|uuid|idx|index|hash|url|uri|link|dataset|subset|split|version|licen[cs]e|timestamp|created|updated"
_ORIGIN = "source|origin|file|model"
#: For the last word of a field's name, the most words that it holds as metadata beside a document, and an exchange.
_MOST_WORDS = {
    "meta|metadata|rejected|^(meta|metadata|rejected) .*": (math.inf, math.inf),
    f"{_IDENTITY}|path|filename|repo|annotator|generator|copyright|added|at": (math.inf, 8),
    "name|title|author|language|lang|locale|country|date|time|year|category|categorie|type|kind|domain|genre|tag"
    "|keyword|level|difficulty|quality|rating|weight|count|length|attribute|moderation|score"
    "|^(is|has|num|score) .*": (math.inf, 3),
    f"{_ORIGIN}|task|subject|label": (8, 1),
    "topic|state|header": (8, 0),
    ".*": (1, 0),
}
#: Beside a prompt alone the whole name counts, since `answer_id` or `class_index` may be the answer.
_NEVER_AN_ANSWER = re.compile(
    "((prompt|question|conversation|session|request|user|task|sample|example|data|source) )?"
    f"({_IDENTITY}|{_ORIGIN}|meta|metadata)( (id|name|at))?"
)
#: The names that a table's row numbers get, where its first column has no header.
_ROW_NUMBERS = re.compile(r"column1|Unnamed: 0(\.\d)?|__index_level_0__|")
#: An id, a code, a class or a time. A sentence has spaces or ends in a stop, or is in a script that needs neither.
_ONE_WORD = re.compile(r"([\d-]{10} )?[!-~]*[\w/=]", re.ASCII)
_FLAGS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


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


def as_flag(value: object) -> bool | None:
    """True or False for a value such as `0` or `"yes"`, and None for one that says neither."""
    return _FLAGS.get(str(value).strip().lower().removesuffix(".0"))


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def parsed(value: Any, name: str) -> Any:
    """The value of a field that holds lists or objects, which tables often store as JSON text."""
    try:
        return plain(json.loads(value)) if isinstance(value, str) else value
    except ValueError as error:
        raise LadderError(f"A record's {name!r} is not JSON: {error}.") from None


def is_metadata(name: str, value: object, beside: Beside) -> bool:
    """Whether a field is plainly metadata: it holds no more than its name leads one to expect."""
    most = _most_words(name, beside)
    if is_empty(value) or most == math.inf or (_ROW_NUMBERS.fullmatch(name) and str(value).isdigit()):
        return True
    if isinstance(value, dict):
        return most > 0 and all(
            is_metadata(str(key), item, beside) or (beside is not Beside.PROMPT and is_metadata(name, item, beside))
            for key, item in value.items()
        )
    if isinstance(value, list) and beside is Beside.DOCUMENT:
        return all(is_metadata(name, item, beside) for item in value)
    text = as_text(value).strip()
    if most > 1:
        return sum(any(map(str.isalpha, word)) for word in text.split()) <= most
    return not text or (most == 1 and bool(_ONE_WORD.fullmatch(text)))


@lru_cache
def _most_words(name: str, beside: Beside) -> float:
    """The most words that metadata of this name holds. `promptId` is the same name as `prompt_id`."""
    words = " ".join(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))
    if beside is Beside.PROMPT:
        return 1 if _NEVER_AN_ANSWER.fullmatch(words) else 0
    return next(most[beside] for last, most in _MOST_WORDS.items() if re.search(f"(^| )({last})s?$", words))


def unused(what: str, name: str, use: str = "answer") -> LadderError:
    """The error for a part of a record that would be dropped. `use` is a part that it might be."""
    return LadderError(
        f"{what} To use it, say what it is, as in read_as={{{name!r}: {use!r}}} or --read-as {name}={use}. "
        f"To leave it out, give read_as={{{name!r}: 'ignore'}} or --read-as {name}=ignore."
    )
