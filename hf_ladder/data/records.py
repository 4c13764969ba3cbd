"""From a record, in any of the shapes that data sets have, to a document.

Each field of a record is used, or repeats what is used, or is plainly metadata. Any other is an error.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import Any

from hf_ladder.data.messages import REASONING_KEYS, ROLES, Chat, Message, are_messages, read_messages
from hf_ladder.data.values import Beside, as_flag, as_text, is_empty, is_metadata, paragraphs, parsed, plain, unused
from hf_ladder.errors import LadderError

#: Text, a conversation or token ids.
Document = str | Chat | list[int]

#: The names that each part of a record goes by, the preferred ones first.
_NAMES = {
    "input_ids": ("input_ids",),
    "messages": ("messages", "conversation", "conversations"),
    "text": ("text", "content", "sentence", "document", "body"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "prompt": ("prompt", "instruction", "question"),
    "context": ("input", "context", "contexts", "passage", "passages", "documents"),
    "choices": ("choices", "options", "option1", "option2"),
    "reasoning": (*REASONING_KEYS, "rationale"),
    "solution": ("solution",),
    "answer": ("completion", "output", "response", "answer", "chosen", "answers", "answerkey"),
    #: An answer where the record needs one, and otherwise a class.
    "label": ("target", "label"),
    "tools": ("tools", "functions"),
    "switches": ("chat_template_kwargs",),
    "switch": ("enable_thinking", "reasoning_effort"),
}
_PART_OF = {name: part for part, names in _NAMES.items() for name in names}
_RANK = {name: rank for rank, name in enumerate(_PART_OF)}
#: In these parts, the text `NaN` is a table's empty cell. As a prompt or an answer, it may be meant.
_OPTIONAL_PARTS = ("system", "history", "context", "choices", "reasoning", "tools", "switches", "switch")


class DocumentKind(Enum):
    #: Or token ids.
    TEXT = auto()
    CHAT = auto()
    #: A chat with no answer.
    PROMPT = auto()


def to_document(record: object, column: str | None, read_as: Mapping[str, str]) -> Document:
    """A record's document. The user may name the `column` that holds it all, or give fields parts with `read_as`."""
    record = plain(record)
    if isinstance(record, dict):
        return _Record(record, column, read_as).document()
    document = _from_value(record, read_as)
    return _checked(document) if isinstance(document, Chat) else document


def is_blank(document: Document) -> bool:
    return not (document.strip() if isinstance(document, str) else document)


def document_kind(document: Document) -> DocumentKind:
    if not isinstance(document, Chat):
        return DocumentKind.TEXT
    return DocumentKind.CHAT if document.answers else DocumentKind.PROMPT


def _awaits_answer(document: Document) -> bool:
    return document_kind(document) is DocumentKind.PROMPT


def _part_of(name: str, value: object) -> str | None:
    """The part that a field's name stands for, unless its value shows that the name has another sense."""
    part = _PART_OF.get(name)
    if part == "reasoning" and as_flag(value) is not None:
        return "switch"
    if part == "reasoning" and not isinstance(value, str | list):
        return None
    if part == "choices" and isinstance(value, list):
        for choice in (item for item in value if isinstance(item, dict) and item.keys() != {"label", "text"}):
            is_log = "finish_reason" in choice or are_messages([choice.get("message")])
            return "answer" if is_log else None
    return part


class _Record:
    """Takes a record's fields one by one, and knows which are left."""

    def __init__(self, record: dict[Any, Any], column: str | None, read_as: Mapping[str, str]) -> None:
        if column is not None and column not in record:
            raise LadderError(f"The data has no column {column!r}: set text_column to one of {list(record)}.")
        self._record, self._column = record, column
        keys = {name: str(name).strip().lower() for name in record}
        self._by_key = {keys[name]: value for name, value in record.items()}
        # What is said of a field, such as `text`, is not meant for a role or a key of that name inside a message.
        self._read_as = {name: part for name, part in read_as.items() if name not in keys.values()}
        # What the user has named comes first.
        order = sorted(record, key=lambda name: -1 if keys[name] in read_as else _RANK.get(keys[name], 0))
        self._parts = {name: read_as.get(keys[name]) or _part_of(keys[name], record[name]) for name in order}
        # In translation, `source` is the text to work on. Elsewhere it says where a record is from.
        if "target" in keys.values() and "prompt" in self._parts.values():
            self._parts |= {name: self._parts[name] or "context" for name in record if keys[name] == "source"}
        # A table that was made from records with different keys fills the missing ones with None.
        self._left = {
            name: record[name]
            for name, part in self._parts.items()
            if part != "ignore" and (not is_empty(record[name]) or (part == "answer" and record[name] in ([], {})))
            if part not in _OPTIONAL_PARTS or record[name] not in ("NaN", "nan")
        }

    def document(self) -> Document:
        document = self._main()
        if isinstance(document, list):  # the other fields are what the ids were made from
            mask = self._by_key.get("attention_mask") or [1] * len(document)
            if len(mask) != len(document):
                raise LadderError(f"A record has {len(document)} token ids, but an attention_mask of {len(mask)}.")
            return [token for token, is_real in zip(document, mask, strict=True) if is_real]
        if isinstance(document, Chat):
            self._add_context(document.messages)
            document = _checked(self._with_extras(self._with_answer(document)))
            document = document if document.messages else ""
        # A user who names the column has chosen among the fields, but the model must still not replace an answer.
        if self._column is None or _awaits_answer(document):
            self._require_nothing_left(document)
        return document

    def _names(self, *parts: str) -> list[str]:
        return [name for part in parts for name in self._left if self._parts[name] == part]

    def _take(self, *parts: str) -> Any:
        """The first field that is left of these parts, or None."""
        return next((self._left.pop(name) for name in self._names(*parts)), None)

    def _take_all(self, *parts: str) -> list[Any]:
        return [self._left.pop(name) for name in self._names(*parts)]

    def _main(self) -> Document:
        """The field that holds the whole document, or else the prompt."""
        if self._column is not None:
            return self._whole(self._column)
        for name in self._names("input_ids", "messages", "text"):
            # A CSV file holds lists as their printed form, which is not the text that was meant.
            if self._parts[name] == "text" or not isinstance(self._left[name], str):
                document = self._whole(name)
                if isinstance(document, str) and self._names("answer", "solution") and not self._names("prompt"):
                    return self._prompt([document])
                return document
        if printed := self._names("input_ids", "messages"):
            return self._whole(printed[0])
        if "prompt" in self._parts.values() or (self._names("context") and self._names("answer")):
            return self._prompt(self._take_all("prompt"))
        if "rejected" in self._record and "chosen" in self._left:  # each has the prompt in it
            return self._whole("chosen")
        if not self._left or {"input_ids", "messages", "text"} & set(self._parts.values()):
            return ""
        raise LadderError(
            f"A record of the data has no column 'text', 'messages' or 'input_ids': set text_column to one of "
            f"{list(self._record)}, or name a prompt and its answer, as in --read-as NAME=prompt OTHER=answer. "
            "In a table, the first line must be the header."
        )

    def _whole(self, name: str) -> Document:
        """The document in a field. If the record has several fields of text, it is all of them."""
        texts = [other for other in self._record if other in self._names("text")]
        if self._column is None and name in texts and (len(texts) > 1 or isinstance(self._left[name], int | float)):
            return _joined([self._left.pop(other) for other in texts])
        value = self._left.pop(name, None)
        if isinstance(value, str) and self._parts[name] in ("input_ids", "messages"):
            raise LadderError(f"The column {name!r} holds text, not lists: save the data as JSON Lines or Parquet.")
        return _from_value(value, self._read_as)

    def _prompt(self, prompts: list[Any]) -> Document:
        """The history, and then the prompt. That may be text, or messages already."""
        messages: list[Message] = []
        history = parsed(self._take("history"), "history") or []
        if are_messages(history):
            messages = read_messages(history, self._read_as)
        elif isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            for question, answer in history:
                messages += self._turn("user", question) + self._turn("assistant", answer)
        else:
            raise LadderError("A record's history must be a list of pairs, each a prompt and its answer.")
        if prompts and are_messages(prompts[0]):
            messages += self._turn("user", prompts[0])
            # Any other prompt is added to those messages as a context is.
            self._add_context(messages, prompts[1:])
        else:
            text = _joined(prompts)
            if contexts := self._take_contexts():
                text = paragraphs(text, *contexts).strip()
            messages += self._turn("user", text)
        return Chat(messages, reads_as_text=True) if messages or self._names("answer", "solution") else ""

    def _take_contexts(self) -> list[str]:
        return [*map(_passages, self._take_all("context")), *map(_choices, self._take_all("choices"))]

    def _add_context(self, messages: list[Message], prompts: Sequence[Any] = ()) -> None:
        """Add to the user's last message the contexts and choices that the chat does not hold already."""
        asked = [message for message in messages if message["role"] == "user"]
        if asked and (prompts or self._names("context", "choices")):
            texts = [*map(_passages, prompts), *self._take_contexts()]
            new = [text for text in texts if not _repeats(text, Chat(messages).text)]
            asked[-1]["content"] = paragraphs(asked[-1]["content"], *new)

    def _with_answer(self, chat: Chat) -> Chat:
        """Add the record's answer, unless the messages end in one."""
        if chat.messages and chat.is_answered and not (chat.reads_as_text and self._names("answer")):
            return chat
        solution, names = as_text(self._take("solution")), self._names("answer")
        names = names or ([] if solution else self._names("label"))
        answer = _one_answer(str(names[0]), self._left.pop(names[0])) if names else None
        if solution and not are_messages(answer):
            answer = solution if _repeats(answer, solution) else paragraphs(solution, as_text(answer))
        turns = self._turn("assistant", answer)
        if turns and (reasoning := paragraphs(*map(_passages, self._take_all("reasoning")))):
            turns[-1]["reasoning_content"] = reasoning
        # Preference data sets often repeat the prompt in the answer.
        starts_anew = bool(turns) and turns[0]["role"] != "assistant"
        has_prompt = starts_anew and all(_repeats(each["content"], Chat(turns).text) for each in chat.messages)
        return replace(chat, messages=turns if has_prompt else chat.messages + turns)

    def _turn(self, role: str, value: object) -> list[Message]:
        """A value as the messages of one turn. One that is neither text nor messages is written as JSON."""
        given: Any = [value] if isinstance(value, dict) and value.keys() & {"content", "tool_calls"} else value
        if given and are_messages(given):
            messages = read_messages(given, self._read_as)
            if role == "user" or Chat(messages).answers:
                return messages
        return [{"role": role, "content": as_text(value)}] if as_text(value).strip() else []

    def _with_extras(self, chat: Chat) -> Chat:
        """Add the system prompt, the tools and the template's switches, which some formats keep beside the chat."""
        messages = chat.messages
        if messages and messages[0]["role"] != "system" and self._names("system"):
            messages = [{"role": "system", "content": paragraphs(*map(_passages, self._take_all("system")))}, *messages]
        switches = parsed(self._take("switches"), "chat_template_kwargs") or {}
        if not isinstance(switches, dict):
            raise LadderError(f"A record's chat_template_kwargs must be an object, but is {as_text(switches)[:80]}.")
        for name in self._names("switch"):
            key, value = name.strip().lower(), self._left.pop(name)
            # Some templates call the switch `thinking`, and most `enable_thinking`.
            switches |= {key: value} if key in _NAMES["switch"] else {"thinking": value, "enable_thinking": value}
        switches = {key: _switch(key, value) for key, value in switches.items() if value is not None}
        tools = parsed(self._take("tools") or switches.pop("tools", None), "tools") or []
        tools = [parsed(tool, "tools") for tool in (tools if isinstance(tools, list) else [tools])]
        return Chat(messages, tools or None, chat.reads_as_text, switches)

    def _require_nothing_left(self, document: str | Chat) -> None:
        beside = self._beside(document)
        for name, value in self._left.items():
            part = self._parts[name]
            if is_empty(value) or (part in (None, "label") and is_metadata(str(name), value, beside)):
                continue
            if part not in ("switch", "switches") and not _is_covered(value, part, document):
                use = "text" if isinstance(document, str) else "context" if document.is_answered else "answer"
                if part is None and str(name).lower() in _NAMES["reasoning"]:
                    use = "reasoning"
                raise unused(f"A record's field {name!r} would not be used.", str(name), use)

    def _beside(self, document: str | Chat) -> Beside:
        if isinstance(document, str) or (document.is_answered and not document.reads_as_text):
            return Beside.DOCUMENT
        # Where the answer's own field is blank or ignored, as for a question with no answer, no other stands in for it.
        has_field = any(self._by_key.get(name) is not None for name in _NAMES["answer"])
        return Beside.EXCHANGE if document.is_answered or has_field else Beside.PROMPT


def _switch(name: str, value: object) -> object:
    """A switch's value. Templates test those for thinking with `is false`, which `0` and `"no"` fail."""
    flag = as_flag(value) if name.endswith("thinking") else None
    if flag is None and name == "enable_thinking":
        raise LadderError(f"A record's enable_thinking must be true or false, but is {as_text(value)[:80]}.")
    return value if flag is None else flag


def _is_covered(value: object, part: str | None, document: str | Chat) -> bool:
    """Whether a field only repeats the document, or some of it."""
    if isinstance(document, str):
        return _repeats(value, document)
    if part == "text" and all(_repeats(message["content"], as_text(value)) for message in document.messages):
        return True  # the chat in some template
    if part is None and (document.reads_as_text or not document.is_answered):
        # An answer may quote its prompt, or the task's input. So to be found in the last message is not enough.
        is_in_prompt = document.is_answered and _repeats(value, document.before_last_answer().text)
        return is_in_prompt or _letters(value) == _letters(document.messages[-1]["content"])
    thoughts = [message.get("reasoning_content", "") for message in document.messages]
    return _repeats(value, paragraphs(document.text, *thoughts))


def _repeats(value: object, text: str) -> bool:
    if isinstance(value, list):
        items = [item.get("content") or item.get("value") for item in value] if are_messages(value) else value
        return all(_repeats(item, text) for item in items)
    return (isinstance(value, str) and value in text) or _letters(value) in _letters(text)


def _letters(value: object) -> str:
    """Its words, each between spaces. Copies of a field often differ in their case, spacing or punctuation."""
    words = re.findall(r"\w+", as_text(value).casefold())
    return f" {' '.join(words)} " if words else ""


def _from_value(value: Any, read_as: Mapping[str, str]) -> Document:
    if is_empty(value) or isinstance(value, str):
        return value or ""
    if isinstance(value, Sequence) and all(isinstance(item, int) for item in value):
        return list(value)
    if are_messages(value):
        return Chat(messages) if (messages := read_messages(value, read_as)) else ""
    raise LadderError(
        f"A record of the data holds a {type(value).__name__} that is not text, token ids, or chat messages with "
        "'role' and 'content'."
    )


def _checked(chat: Chat) -> Chat:
    """Refuse a chat that has no answer but has an unknown role, which may be the one that answers."""
    if _awaits_answer(chat):
        for role in (message["role"] for message in chat.messages if message["role"] not in ROLES):
            raise unused(f"A chat has no assistant, but has the role {role!r}.", role)
    return chat


def _joined(values: list[Any]) -> str:
    """The values as paragraphs, less any that repeats what comes before it."""
    text = ""
    for value in values:
        text = text if text and _repeats(value, text) else paragraphs(text, _passages(value))
    return text


def _passages(value: object) -> str:
    """A list of passages as paragraphs, and anything else as text."""
    if isinstance(value, list) and any(isinstance(item, str | dict) for item in value):
        return paragraphs(*map(_passages, value))
    return as_text(value["text"] if isinstance(value, dict) and value.keys() == {"text"} else value)


def _choices(value: object) -> str:
    """One choice to a line, after its label if it has one."""
    if isinstance(value, dict) and value.keys() == {"label", "text"} and isinstance(value["text"], list):
        value = [f"{label}. {text}" for label, text in zip(value["label"], value["text"], strict=False)]
    return "\n".join(map(as_text, value)) if isinstance(value, list) else as_text(value)


def _one_answer(name: str, value: Any) -> object:
    """The answer in a field: the first of accepted `answers`, of spans of the context or of a log's `choices`."""
    if name.strip().lower() == "choices" and isinstance(value, list) and value and isinstance(value[0], dict):
        return value[0].get("message") or value[0].get("text", value)
    is_span = isinstance(value, dict) and "text" in value and value.keys() <= {"text", "answer_start", "answer_end"}
    if is_span:
        return _one_answer("answers", value["text"])
    if name.strip().lower() == "answers" and isinstance(value, list):
        return _one_answer("", value[0]) if value else None
    return value
