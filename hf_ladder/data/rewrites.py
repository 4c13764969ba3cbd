"""Other forms of a chat, for templates that cannot take it as it is. None of them drops anything."""

from collections.abc import Callable
from dataclasses import replace
from itertools import count
from typing import Any

from hf_ladder.data.messages import REASONING_KEYS, Chat, Message
from hf_ladder.data.values import as_text, paragraphs

#: Gives a chat another form. It leaves alone one that has nothing of its kind.
Rewrite = Callable[[Chat], Chat]


def as_plain_text(chat: Chat) -> str:
    """Every part of a chat, one after another, for a model with no template."""
    return tools_as_text(thoughts_as_text(calls_as_text(chat))).text


def _each_message(chat: Chat, key: str, change: Callable[[Message], Message]) -> Chat:
    """With the messages that have `key` changed."""
    return replace(chat, messages=[change(message) if key in message else message for message in chat.messages])


def _without(message: Message, key: str) -> Message:
    return {name: value for name, value in message.items() if name != key}


def with_system(chat: Chat, content: str) -> Chat:
    if chat.messages[0]["role"] == "system":
        return chat
    return replace(chat, messages=[{"role": "system", "content": content}, *chat.messages])


def as_user(chat: Chat, role: str) -> Chat:
    """The messages of `role` become the user's. They join those beside them, so that the turns still alternate."""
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
    """Each call gets an id of nine letters and digits, as Mistral's templates need, and its result the same one."""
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


def results_as_user(chat: Chat) -> Chat:
    return as_user(chat, "tool")


def tool_use_as_text(chat: Chat) -> Chat:
    return results_as_user(calls_as_text(chat))


def calls_with_words_as_text(chat: Chat) -> Chat:
    has_both = any(message["content"] and "tool_calls" in message for message in chat.messages)
    return tool_use_as_text(chat) if has_both else chat


def parallel_calls_as_text(chat: Chat) -> Chat:
    has_several = any(len(message.get("tool_calls", ())) > 1 for message in chat.messages)
    return tool_use_as_text(chat) if has_several else chat
