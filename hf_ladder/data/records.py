"""From a record, in any of the shapes that data sets have, to a document."""

import json
from collections.abc import Mapping, Sequence
from itertools import chain, cycle
from typing import Any

from hf_ladder.data.chats import Chat
from hf_ladder.errors import LadderError

#: Text, a conversation or token ids.
Document = str | Chat | list[int]

_COLUMNS = ("input_ids", "messages", "text")
_OTHER_NAMES = ("content", "sentence", "document", "body", "conversation", "conversations")
_LIST_COLUMNS = ("input_ids", "messages", "conversation", "conversations")
_PROMPTS = ("prompt", "instruction", "question")
_ANSWERS = ("completion", "output", "response", "answer", "chosen", "solution", "target", "answers")
#: What an instruction may come with.
_CONTEXTS = ("input", "context")
_CONTENT_KEYS = ("content", "value", "text", "parts")
_ROLES = {"model": "assistant", "human": "user", "gpt": "assistant", "bot": "assistant", "observation": "tool"}


def to_document(record: object, column: str | None) -> Document:
    if not isinstance(record, Mapping):
        return _from_value(record)
    fields = {str(name).strip().lower(): value for name, value in record.items()}
    if (name := _find_column(record, column)) is not None:
        document = _from_value(record[name])
    elif any(name in fields for name in _PROMPTS):
        document = _from_exchange(fields)
    elif not record:
        return ""
    else:
        raise LadderError(
            f"A row of the data has no column 'text', 'messages' or 'input_ids': set text_column to one of "
            f"{list(record)}."
        )
    if isinstance(document, Chat):
        return _with_extras(document, fields)
    if isinstance(document, list) and (real := fields.get("attention_mask")) is not None:
        return [token for token, is_real in zip(document, real, strict=True) if is_real]
    return document


def is_blank(document: Document) -> bool:
    return not (document.strip() if isinstance(document, str) else document)


def _find_column(record: Mapping[str, Any], wanted: str | None) -> str | None:
    """The column that holds the whole document, if there is one."""
    if wanted is not None and wanted not in record:
        raise LadderError(f"The data has no column {wanted!r}: set text_column to one of {list(record)}.")
    names = {str(name).strip().lower(): name for name in record}
    known = [names[name] for name in _COLUMNS if name in names]
    others = [names[name] for name in _OTHER_NAMES if name in names]
    # A table that was made from records with different keys fills the missing ones with None.
    filled = [name for name in others if not _is_empty(record[name])]
    candidates = [wanted] if wanted else known + (filled if len(filled) == 1 else [])
    # A CSV file holds lists as their printed form, which is not the text that was meant.
    printed = [
        name for name in candidates if isinstance(record[name], str) and record[name] and name.lower() in _LIST_COLUMNS
    ]
    if usable := [name for name in candidates if not _is_empty(record[name]) and name not in printed]:
        return usable[0]
    if printed:
        raise LadderError(f"The column {printed[0]!r} holds text, not lists: save the data as JSON Lines or Parquet.")
    has_prompt = not wanted and any(record[names[name]] for name in _PROMPTS if name in names)
    empty = [] if has_prompt or len(filled) > 1 else candidates or others
    return empty[0] if empty else None


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value)


def _from_value(value: object) -> Document:
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, Sequence) and all(isinstance(item, int) for item in value):
        return list(value)
    if isinstance(value, Sequence) and all(
        isinstance(item, Mapping) and item.keys() & {"role", "from"} for item in value
    ):
        return Chat([_message(item) for item in value])
    raise LadderError(
        f"A row of the data holds a {type(value).__name__} that is not text, token ids, or chat messages with "
        "'role' and 'content'."
    )


def _from_exchange(fields: Mapping[str, Any]) -> Document:
    """A prompt, with its answer if there is one. Either may be text, or messages already."""

    def first_of(names: Sequence[str]) -> Any:
        return next((fields[name] for name in names if fields.get(name) not in (None, "", [])), "")

    prompt, context, answer = first_of(_PROMPTS), first_of(_CONTEXTS), first_of(_ANSWERS)
    if isinstance(prompt, str) and context:
        prompt = f"{prompt}\n\n{context}".strip()
    messages: list[dict[str, Any]] = []
    history = fields.get("history") or []
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        raise LadderError("A row's history must be a list of pairs, each a prompt and its answer.")
    for role, value in zip(cycle(("user", "assistant")), [*chain(*history), prompt, answer], strict=False):
        part = _from_value(_as_one_value(value))
        if isinstance(part, Chat):
            # Preference data sets often repeat the prompt in the answer.
            messages = part.messages if part.messages[: len(messages)] == messages else messages + part.messages
        elif part:
            messages.append({"role": role, "content": str(part)})
    return Chat(messages, reads_as_text=True) if messages else ""


def _as_one_value(value: object) -> object:
    """Question sets give an answer as a number, or as several accepted ones."""
    value = value.get("text") if isinstance(value, Mapping) else value
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return value[0] if value else ""
    return str(value) if isinstance(value, int | float) else value


def _message(given: Mapping[str, Any]) -> dict[str, Any]:
    """As templates expect it. They test whether a key is there, so the empty ones that tables add are dropped."""
    message = {key: value for key, value in given.items() if value is not None and key not in ("from", *_CONTENT_KEYS)}
    role = str(given.get("role") or given.get("from")).strip().lower()
    content = next((given[key] for key in _CONTENT_KEYS if given.get(key)), "")
    if not given.keys() & {*_CONTENT_KEYS, "tool_calls", "function_call"}:
        raise LadderError(f"A chat message needs its text in 'content', but one has only {list(given)}.")
    if isinstance(content, Sequence) and not isinstance(content, str):
        content = "".join(map(_text_of_part, content))
    if not isinstance(content, str):
        raise LadderError(f"A message's content must be text or a list of text parts, not a {type(content).__name__}.")
    return message | {"role": _ROLES.get(role, role), "content": content}


def _text_of_part(part: object) -> str:
    text = part.get("text") if isinstance(part, Mapping) else part
    if not isinstance(text, str):
        kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
        raise LadderError(f"A message holds a part of type {kind!r}, and only text can be used: leave such chats out.")
    return text


def _with_extras(chat: Chat, fields: Mapping[str, Any]) -> Chat:
    """Some formats keep the system prompt and the tools beside the messages."""
    messages, tools = chat.messages, fields.get("tools") or None
    system = fields.get("system") or fields.get("system_prompt")
    if isinstance(system, str) and system and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    try:
        return Chat(messages, json.loads(tools) if isinstance(tools, str) else tools, chat.reads_as_text)
    except ValueError as error:
        raise LadderError(f"A row's tools are not JSON: {error}.") from None
