"""A chat, and reading its messages from the layouts that data sets have into the one that templates expect."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from hf_ladder.data.values import as_flag, as_text, is_empty, paragraphs, parsed, unused
from hf_ladder.errors import LadderError

#: It has a `role` and text as `content`, and may have `reasoning_content`, `tool_calls` and a template's own keys.
Message = dict[str, Any]

#: Each role, and the other names for it, among them the parts of `read_as`.
ROLES = {
    "system": ("developer",),
    "user": ("human", "prompter", "prompt", "context", "text"),
    "assistant": ("model", "gpt", "bot", "ai", "chatbot", "answer"),
    "tool": ("observation", "function", "ipython", "function_response", "tool_response", "tool_result"),
}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought")
_ROLE_OF = {name: role for role, names in ROLES.items() for name in names}
_CALL_KEYS = ("tool_calls", "tool_call", "function_calls", "function_call")
_CONTENT_KEYS = ("content", "value", "text", "parts", "refusal")
_MEDIA_KEYS = ("inline_data", "inlineData", "file_data", "fileData", "image", "audio", "video")
#: The types that a message's parts have. A list with none of them, such as one of named entities, is data.
_PART_TYPE = re.compile(r"(.*_)?(text|refusal|tool|thinking|reasoning|thought|image|audio|video|file|document)(_.*)?")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[Any] | None = None
    #: Whether it came as a prompt and its answer, which a model with no template can read one after the other.
    reads_as_text: bool = False
    #: The template's own switches, such as `enable_thinking`.
    switches: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_answered(self) -> bool:
        return self.messages[-1]["role"] == "assistant"

    @property
    def text(self) -> str:
        return "\n".join(message["content"] for message in self.messages)

    @property
    def answers(self) -> list[int]:
        """The places of the assistant's messages."""
        return [place for place, message in enumerate(self.messages) if message["role"] == "assistant"]

    def before_last_answer(self) -> "Chat":
        return replace(self, messages=self.messages[:-1]) if self.is_answered else self

    def __len__(self) -> int:
        """About its characters, as for a text."""
        return sum(len(message["content"]) + 1 for message in self.messages)


def are_messages(value: object) -> bool:
    """Whether it is a list of messages. One must have words or a call: `{"from": "Oslo", "to": "Rome"}` is data."""
    if not isinstance(value, list) or not all(isinstance(item, dict) and _role(item) for item in value):
        return False
    return any(item.keys() & {*_CONTENT_KEYS, *_CALL_KEYS} or _role(item) in {*ROLES, *_ROLE_OF} for item in value)


def read_messages(given: list[Message], read_as: Mapping[str, str]) -> list[Message]:
    """The messages in the templates' layout. `read_as` says what a role, a key or a type of part means."""
    return [message for each in given if read_as.get(_role(each)) != "ignore" for message in _read(each, read_as)]


def _role(given: Message) -> str:
    return str(given.get("role") or given.get("from") or "").strip().lower()


def _read(given: Message, read_as: Mapping[str, str]) -> Iterator[Message]:
    """The message, after any results of tools that it holds as parts, and before any answer that it has as a key."""
    role = read_as.get(_role(given), _role(given))
    texts, thoughts, calls, results, answers, others = [], [], [], [], [], {}
    for key, value in given.items():
        meaning = read_as.get(str(key).lower(), key)
        # Templates test whether a key is there, so the empty ones that tables add are dropped.
        if key in ("role", "from") or meaning == "ignore" or is_empty(value):
            continue
        if meaning in REASONING_KEYS:
            thoughts.append(as_text(value) if as_flag(value) is None else "")
        elif meaning in _CALL_KEYS:
            calls += _calls(value)
        elif read_as.get(str(key).lower()) == "answer" and _ROLE_OF.get(role, role) == "user":
            answers.append({"role": "assistant", "content": as_text(value)})
        elif meaning in _CONTENT_KEYS or str(key).lower() in read_as:
            is_gemini_text = key == "parts" and isinstance(value, list) and all(isinstance(item, str) for item in value)
            parts = _parts(paragraphs(*value) if is_gemini_text else value, read_as)
            texts.append("".join(part["text"] for part in parts if part["type"] == "text"))
            thoughts += [part["text"] for part in parts if part["type"] == "reasoning"]
            calls += [call for part in parts if part["type"] == "tool_use" for call in _calls(part)]
            results += [part["message"] for part in parts if part["type"] == "tool_result"]
        else:
            others[key] = value
    yield from (others | result for result in results)
    if results and not any([*texts, *thoughts, *calls, *answers]):
        return
    if not (texts or thoughts or calls or given.keys() & {*_CONTENT_KEYS, *_CALL_KEYS}):
        raise LadderError(
            f"A chat message needs its text in 'content', but one has only {list(given)}. To read another key, give "
            "read_as={KEY: 'text'} or --read-as KEY=text."
        )
    content = paragraphs(*dict.fromkeys(texts))
    if role in _CALL_KEYS:
        role = "assistant"
        with suppress(LadderError):  # a call that is not JSON is in the model's own notation, and stays text
            calls, content = calls + _calls(content), ""
    elif role in REASONING_KEYS:
        role = "assistant"
    extras = {"reasoning_content": paragraphs(*dict.fromkeys(thoughts)), "tool_calls": calls}
    yield others | {"role": _ROLE_OF.get(role, role), "content": content} | {k: v for k, v in extras.items() if v}
    yield from answers


def _parts(content: object, read_as: Mapping[str, str]) -> list[dict[str, Any]]:
    """The parts of a message's content. A number, an object or a list of data is one part, of JSON text."""
    content = [content] if isinstance(content, dict) and content.get("type") == "text" else content
    items = content if isinstance(content, list) else [None]
    typed = [_typed(item) for item in items]
    kinds = {str(part.get("type")) for part in typed}
    has_part = any(_PART_TYPE.fullmatch(kind) or kind in _MEDIA_KEYS or kind.lower() in read_as for kind in kinds)
    if not (all(typed) and has_part) or all(isinstance(item, str) for item in items):
        return [{"type": "text", "text": as_text(content)}]
    parts = []
    for part in typed:
        kind = str(part["type"])
        meaning = read_as.get(kind.lower(), kind)
        text = next((part[key] for key in ("text", kind, "content") if part.get(key) is not None), None)
        if meaning == "ignore":
            continue
        if meaning == "tool_use":
            parts.append(part)
        elif meaning == "tool_result":
            words = "".join(each.get("text", "") for each in _parts(text, read_as))
            call = {"tool_call_id": part["tool_use_id"]} if part.get("tool_use_id") else {}
            parts.append({"type": meaning, "message": {"role": "tool", "content": words, **call}})
        elif meaning in REASONING_KEYS or part.get("thought"):
            parts.append({"type": "reasoning", "text": as_text(text)})
        elif kind.endswith(("text", "refusal")):
            parts.append({"type": "text", "text": as_text(text)})
        elif meaning != kind:
            parts.append({"type": "text", "text": as_text(part)})
        else:
            raise unused(f"A message holds a part of type {kind!r}, which is not text.", kind, "text")
    return parts


def _typed(item: object) -> dict[str, Any]:
    """A part with its `type`, which Gemini's layout gives as a key instead. Empty if `item` is no part."""
    part = {"text": item} if isinstance(item, str) else item
    if not isinstance(part, dict):
        return {}
    part = {key: value for key, value in part.items() if value is not None}
    if call := part.get("functionCall") or part.get("function_call"):
        return {"type": "tool_use", "function": call}
    if result := part.get("functionResponse") or part.get("function_response"):
        return {"type": "tool_result", "content": result}
    if kind := part.get("type") or next((key for key in _MEDIA_KEYS if key in part), None):
        return part | {"type": kind}
    return part | {"type": "text"} if "text" in part and part.keys() <= {"text", "thought"} else {}


def _calls(given: object) -> list[dict[str, Any]]:
    """One tool call or several, in the layout of transformers: under `function`, with the arguments as an object."""
    given, calls = parsed(given, "tool_calls"), []
    for call in given if isinstance(given, list) else [given]:
        call = parsed(call, "tool_calls")
        function = (call.get("function") or call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not function.get("name"):
            raise LadderError(f"A tool call needs a 'name' and 'arguments', but one is {as_text(call)[:80]}.")
        arguments: Any = next((function[key] for key in _ARGUMENT_KEYS if not is_empty(function.get(key))), {})
        with suppress(LadderError):  # models do write arguments that are not JSON
            arguments = parsed(arguments, "arguments")
        number = {"id": call["id"]} if call.get("id") else {}
        calls.append({**number, "type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return calls
