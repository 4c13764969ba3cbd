"""Putting a chat through a model's template, so that every part of it shows.

Templates differ in what they accept, and many skip in silence what they do not know. So each is tried once on some
small chats, to find the form that it needs for a system prompt, a thought, the tools, a call and its result.
"""

import inspect
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import lru_cache, partial
from itertools import product
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from hf_ladder.data import rewrites
from hf_ladder.data.messages import Chat, Message
from hf_ladder.data.rewrites import Rewrite
from hf_ladder.errors import LadderError

#: Stand-ins for a message's text, which show where a template puts it.
QUESTION, ANSWER, THOUGHT = "§QUESTION§", "§ANSWER§", "§THOUGHT§"
_STAND_IN = re.compile("§[A-Z]+§")
#: Some templates print the date. Rows must not change with it, or a run could not be resumed the next day.
_DAY = datetime(2025, 1, 1)
_TODAY = re.compile(r"""strftime_now\((['"])([^'"]*)\1\)""")
#: These arguments of `apply_chat_template` are not for the template, so a record cannot set them.
_RESERVED = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters.keys() - {"documents"}
_USER, _ASSISTANT = {"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}
_SYSTEM, _RESULT = {"role": "system", "content": "§SYSTEM§"}, {"role": "tool", "content": "§RESULT§"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
_TOOL = {"name": "tool", "description": "A tool.", "parameters": _PARAMETERS}


def _calling(*names: str, content: str = "") -> Message:
    calls = [{"type": "function", "function": {"name": name, "arguments": {"key": "§value§"}}} for name in names]
    return {"role": "assistant", "content": content, "tool_calls": calls}


#: The forms to try, each a list of rewrites, with the nearest to the user's own first.
_Forms = Sequence[tuple[Rewrite, ...]]
_ROLES_IN_PARTS = ((), ("system", "user", "assistant", "tool"), ("user", "assistant"), ("user",), ("system",))
_SYSTEM_FORMS: _Forms = (
    (),
    (partial(rewrites.with_system, content=""),),
    (partial(rewrites.with_system, content="You are a helpful assistant."),),
    (partial(rewrites.as_user, role="system"),),
)
_TOOL_FORMS: _Forms = ((rewrites.nested_tools,), (rewrites.flat_tools,), (rewrites.tools_as_text,))
#: For each other thing that a chat may hold, a chat that has it, and its forms.
_TRIALS: Sequence[tuple[list[Message], _Forms]] = (
    (
        [_USER, _ASSISTANT | {"reasoning_content": THOUGHT}],
        [(rewrites.thoughts_by_every_name,), (rewrites.thoughts_as_text,)],
    ),
    (
        [_USER, _calling("§CALL§")],
        [
            (),
            (rewrites.numbered_calls,),
            (rewrites.arguments_as_text,),
            (rewrites.flat_calls,),
            (rewrites.arguments_as_text, rewrites.flat_calls),
            (rewrites.calls_as_text,),
        ],
    ),
    (
        [_USER, _calling("§CALL§"), _RESULT, _ASSISTANT],
        [(), (rewrites.numbered_calls,), (rewrites.results_as_user,), (rewrites.tool_use_as_text,)],
    ),
    ([_USER, _calling("§CALL§", content="§WORDS§"), _RESULT, _ASSISTANT], [(), (rewrites.calls_with_words_as_text,)]),
    ([_USER, _calling("§CALL§", "§OTHER§"), _RESULT, _RESULT, _ASSISTANT], [(), (rewrites.parallel_calls_as_text,)]),
)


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
