"""Putting a chat through a model's template, so that every part of it shows.

Templates differ in what they accept, and many skip in silence what they do not know. So each is tried once on some
small chats, to find the form that it needs for a system prompt, a thought, the tools, a call and its result.
"""

import inspect
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import lru_cache, partial
from itertools import count, product
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from hf_ladder.data.messages import REASONING_KEYS, Chat, Message
from hf_ladder.data.values import as_text, paragraphs
from hf_ladder.errors import LadderError

#: Stand-ins for a message's text, which show where a template puts it.
QUESTION, ANSWER, THOUGHT = "§QUESTION§", "§ANSWER§", "§THOUGHT§"
_STAND_IN = re.compile("§[A-Z]+§")
#: Some templates print the date. Sequences must not change with it, or a run could not be resumed the next day.
_DAY = datetime(2025, 1, 1)
_TODAY = re.compile(r"""strftime_now\((['"])([^'"]*)\1\)""")
#: These arguments of `apply_chat_template` are not for the template, so a record cannot set them.
_RESERVED = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters.keys() - {"documents"}
_USER, _ASSISTANT = {"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}
_SYSTEM, _RESULT = {"role": "system", "content": "§SYSTEM§"}, {"role": "tool", "content": "§RESULT§"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
_TOOL = {"name": "tool", "description": "A tool.", "parameters": _PARAMETERS}

#: Gives a chat another form, and drops nothing. It leaves alone a chat that has nothing of its kind.
Rewrite = Callable[[Chat], Chat]
#: The forms to try, each a list of rewrites, with the nearest to the user's own first.
_Forms = Sequence[tuple[Rewrite, ...]]


@dataclass(frozen=True)
class Template:
    tokenizer: PreTrainedTokenizerBase
    source: str
    steps: tuple[Rewrite, ...] = ()
    #: The roles whose content it reads only as a list of parts.
    roles_in_parts: tuple[str, ...] = ()

    def fit(self, chat: Chat) -> Chat:
        """The chat in the form that this template needs."""
        for rewrite in self.steps:
            chat = rewrite(chat)
        return chat

    def render(self, chat: Chat, to_be_answered: bool = False) -> str:
        """The text of a chat that has been through `fit`."""
        if reserved := chat.switches.keys() & _RESERVED:
            raise LadderError(f"chat_template_kwargs cannot set {min(reserved)!r}, which is not a template's switch.")
        messages = [
            message | {"content": [{"type": "text", "text": message["content"]}]}
            if message["role"] in self.roles_in_parts
            else message
            for message in chat.messages
        ]
        options = {"chat_template": self.source, "tokenize": False, "add_generation_prompt": to_be_answered}
        try:
            return self.tokenizer.apply_chat_template(messages, chat.tools, **options, **chat.switches)
        except (TemplateError, TypeError, ValueError, LookupError) as error:
            raise LadderError(f"The model's chat template refuses a chat: {error}") from None

    def shows(self, messages: list[Message], tools: list[Any] | None) -> bool:
        """Whether it prints every stand-in, and no part or argument as a Python object."""
        try:
            text = self.render(self.fit(Chat(messages, tools)))
        except LadderError:
            return False
        is_whole = all(stand_in in text for stand_in in _STAND_IN.findall(str([messages, tools])))
        return is_whole and "': '§" not in text


def template_for(chat: Chat, tokenizer: PreTrainedTokenizerBase) -> Template:
    if not tokenizer.chat_template:
        raise LadderError("The data holds chat messages, but the tokenizer has no chat template.")
    try:
        return _tried_template(tokenizer, tokenizer.get_chat_template(tools=chat.tools), bool(chat.tools))
    except ValueError as error:
        raise LadderError(f"The model's chat template refuses a chat: {error}") from None


@lru_cache(maxsize=8)
def _tried_template(tokenizer: PreTrainedTokenizerBase, source: str, has_tools: bool) -> Template:
    source = _TODAY.sub(lambda call: json.dumps(_DAY.strftime(call[2])), source)
    # A template for tools may need some, in either layout.
    tools = [{"type": "function", "function": _TOOL, **_TOOL}] if has_tools else None
    forms = (Template(tokenizer, source, *form) for form in product(_SYSTEM_FORMS, _ROLES_IN_PARTS))
    usable = (each for each in forms if all(each.shows([*lead, _USER, _ASSISTANT], tools) for lead in ([], [_SYSTEM])))
    if (template := next(usable, None)) is None:
        return Template(tokenizer, source)  # a chat will meet the template's own reason
    if has_tools:
        template = _first_that_shows(template, _TOOL_FORMS, [_USER, _ASSISTANT], [_TOOL | {"name": "§TOOL§"}])
    for messages, options in _TRIALS:
        template = _first_that_shows(template, options, messages, tools)
    return template


def _first_that_shows(template: Template, forms: _Forms, messages: list[Message], tools: list[Any] | None) -> Template:
    others = (replace(template, steps=(*form, *template.steps)) for form in forms)
    return next((other for other in others if other.shows(messages, tools)), template)


def as_plain_text(chat: Chat) -> str:
    """Every part of a chat, one after another, for a model with no template."""
    return tools_as_text(thoughts_as_text(calls_as_text(chat))).text


def _each_message(chat: Chat, key: str, change: Callable[[Message], Message]) -> Chat:
    """The chat, with `change` made to each message that has `key`."""
    return replace(chat, messages=[change(message) if key in message else message for message in chat.messages])


def _without(message: Message, key: str) -> Message:
    return {name: value for name, value in message.items() if name != key}


def with_system(chat: Chat, content: str) -> Chat:
    if chat.messages[0]["role"] == "system":
        return chat
    return replace(chat, messages=[{"role": "system", "content": content}, *chat.messages])


def as_user(chat: Chat, role: str) -> Chat:
    """Make the messages of `role` the user's. They join those beside them, so that the turns still alternate."""
    messages: list[Message] = []
    for before, message in zip([{"role": None}, *chat.messages], chat.messages, strict=False):
        roles = {before["role"], message["role"]}
        if role in roles and roles <= {role, "user"}:
            messages[-1] = messages[-1] | {"content": paragraphs(messages[-1]["content"], message["content"])}
        else:
            messages.append({"role": "user", "content": message["content"]} if message["role"] == role else message)
    return replace(chat, messages=messages)


def thoughts_by_every_name(chat: Chat) -> Chat:
    return _each_message(chat, "reasoning_content", lambda m: m | dict.fromkeys(REASONING_KEYS, m["reasoning_content"]))


def thoughts_as_text(chat: Chat) -> Chat:
    def change(message: Message) -> Message:
        content = paragraphs(message["reasoning_content"], message["content"])
        return _without(message, "reasoning_content") | {"content": content}

    return _each_message(chat, "reasoning_content", change)


def _function(tool: Any) -> Any:
    return (tool.get("function") or tool) if isinstance(tool, dict) else tool


def nested_tools(chat: Chat) -> Chat:
    def nested(tool: Any) -> Any:
        is_flat = isinstance(tool, dict) and "name" in tool and "function" not in tool
        return {"type": "function", "function": tool} if is_flat else tool

    return replace(chat, tools=chat.tools and [nested(tool) for tool in chat.tools])


def flat_tools(chat: Chat) -> Chat:
    return replace(chat, tools=chat.tools and [_function(tool) for tool in chat.tools])


def tools_as_text(chat: Chat) -> Chat:
    if not chat.tools:
        return chat
    system, *others = with_system(chat, "").messages
    content = paragraphs(system["content"], as_text([_function(tool) for tool in chat.tools]))
    return replace(chat, messages=[system | {"content": content}, *others], tools=None)


def _each_call(chat: Chat, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Chat:
    return _each_message(chat, "tool_calls", lambda m: m | {"tool_calls": [change(call) for call in m["tool_calls"]]})


def arguments_as_text(chat: Chat) -> Chat:
    def change(call: dict[str, Any]) -> dict[str, Any]:
        return call | {"function": call["function"] | {"arguments": as_text(call["function"]["arguments"])}}

    return _each_call(chat, change)


def flat_calls(chat: Chat) -> Chat:
    return _each_call(chat, lambda call: _without(call, "function") | call["function"])


def numbered_calls(chat: Chat) -> Chat:
    """Give each call and its result an id of nine letters and digits, as Mistral's templates need."""
    numbers, messages = count(1), []
    waiting: list[tuple[object, dict[str, Any]]] = []
    for message in chat.messages:
        if "tool_calls" in message:
            waiting = [(call.get("id"), call | {"id": f"call{next(numbers):05}"}) for call in message["tool_calls"]]
            message = message | {"tool_calls": [call for _, call in waiting]}
        elif message["role"] == "tool" and waiting:
            place = next((n for n, (given, _) in enumerate(waiting) if given == message.get("tool_call_id")), 0)
            call = waiting.pop(place)[1]
            message = {"name": call["function"]["name"]} | message | {"tool_call_id": call["id"]}
        messages.append(message)
    return replace(chat, messages=messages)


def calls_as_text(chat: Chat) -> Chat:
    def change(message: Message) -> Message:
        calls = [as_text(_function(call)) for call in message["tool_calls"]]
        return _without(message, "tool_calls") | {"content": paragraphs(message["content"], *calls)}

    return _each_message(chat, "tool_calls", change)


def tool_use_as_text(chat: Chat) -> Chat:
    return as_user(calls_as_text(chat), "tool")


def calls_with_words_as_text(chat: Chat) -> Chat:
    has_both = any(message["content"] and "tool_calls" in message for message in chat.messages)
    return tool_use_as_text(chat) if has_both else chat


def parallel_calls_as_text(chat: Chat) -> Chat:
    has_several = any(len(message.get("tool_calls", ())) > 1 for message in chat.messages)
    return tool_use_as_text(chat) if has_several else chat


def _calling(*names: str, content: str = "") -> Message:
    calls = [{"type": "function", "function": {"name": name, "arguments": {"key": "§value§"}}} for name in names]
    return {"role": "assistant", "content": content, "tool_calls": calls}


_ROLES_IN_PARTS = ((), ("system", "user", "assistant", "tool"), ("user", "assistant"), ("user",), ("system",))
_SYSTEM_FORMS: _Forms = (
    (),
    (partial(with_system, content=""),),
    (partial(with_system, content="You are a helpful assistant."),),
    (partial(as_user, role="system"),),
)
_TOOL_FORMS: _Forms = ((nested_tools,), (flat_tools,), (tools_as_text,))
#: For each other thing that a chat may hold, a chat that has it, and its forms.
_TRIALS: Sequence[tuple[list[Message], _Forms]] = (
    ([_USER, _ASSISTANT | {"reasoning_content": THOUGHT}], [(thoughts_by_every_name,), (thoughts_as_text,)]),
    (
        [_USER, _calling("§CALL§")],
        [
            (),
            (numbered_calls,),
            (arguments_as_text,),
            (flat_calls,),
            (arguments_as_text, flat_calls),
            (calls_as_text,),
        ],
    ),
    (
        [_USER, _calling("§CALL§"), _RESULT, _ASSISTANT],
        [(), (numbered_calls,), (partial(as_user, role="tool"),), (tool_use_as_text,)],
    ),
    ([_USER, _calling("§CALL§", content="§WORDS§"), _RESULT, _ASSISTANT], [(), (calls_with_words_as_text,)]),
    ([_USER, _calling("§CALL§", "§OTHER§"), _RESULT, _RESULT, _ASSISTANT], [(), (parallel_calls_as_text,)]),
)
