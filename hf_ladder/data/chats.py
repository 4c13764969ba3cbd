"""Conversations: their tokens, which of those are the assistant's, and the form that a template gives them."""

import json
import re
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_ladder.data.vocabulary import end_tokens, special_tokens
from hf_ladder.errors import LadderError

#: Stand-ins for a message's text, which show where a template puts it.
_QUESTION, _ANSWER = "§QUESTION§", "§ANSWER§"
#: Some templates print the date. Rows must not change with it, or a run could not be resumed the next day.
_DAY = datetime(2025, 1, 1)
_TODAY = re.compile(r"""strftime_now\((['"])([^'"]*)\1\)""")
#: The token that ends a turn comes within this many tokens of the turn's text.
_ENDING_TOKENS = 3


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    tools: list[object] | None = None
    #: Whether it came as a prompt and its answer, which a model with no template can read one after the other.
    reads_as_text: bool = False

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


def render(chat: Chat, tokenizer: PreTrainedTokenizerBase, to_be_answered: bool = False) -> str:
    if not tokenizer.chat_template:
        raise LadderError("The data holds chat messages, but the tokenizer has no chat template.")
    try:
        template = tokenizer.get_chat_template(tools=chat.tools)
        template = _TODAY.sub(lambda call: json.dumps(_DAY.strftime(call[2])), template)
        return tokenizer.apply_chat_template(
            chat.messages, chat.tools, chat_template=template, tokenize=False, add_generation_prompt=to_be_answered
        )
    except (TemplateError, TypeError, ValueError) as error:
        raise LadderError(f"The model's chat template refuses a chat: {error}") from None


def encode_text(text: str, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def encode_prompt(chat: Chat, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The tokens up to where the last answer begins."""
    return encode_text(render(chat.before_last_answer(), tokenizer, to_be_answered=True), tokenizer)


def encode_chat(chat: Chat, tokenizer: PreTrainedTokenizerBase) -> tuple[list[int], list[bool]]:
    """The tokens, and for each whether it is part of the prompt: not the assistant's words or their ending.

    Few templates mark an answer, so it is found as the tokens that change when the message is replaced.
    """
    ids = encode_text(render(chat, tokenizer), tokenizer)
    is_prompt, special = [True] * len(ids), special_tokens(tokenizer)
    for place in chat.answers:
        messages = list(chat.messages)
        messages[place] = {"role": "assistant", "content": _ANSWER}
        other = encode_text(render(replace(chat, messages=messages), tokenizer), tokenizer)
        start = _common_length(ids, other)
        end = len(ids) - _common_length(ids[start:][::-1], other[start:][::-1])
        following = ids[end : end + _ENDING_TOKENS]
        end += next((offset + 1 for offset, token in enumerate(following) if token in special), len(following[:1]))
        is_prompt[start:end] = [False] * (end - start)
    return ids, is_prompt


def _common_length(first: list[int], second: list[int]) -> int:
    pairs = zip(first, second, strict=False)
    return next((place for place, (one, other) in enumerate(pairs) if one != other), min(len(first), len(second)))


@dataclass(frozen=True)
class ChatFormat:
    """The template's tokens before a question, between it and the answer, and after the answer."""

    opening: list[int]
    between: list[int]
    closing: list[int]
    #: Other tokens with which the model may end a turn.
    end_tokens: tuple[int, ...]

    def fits(self, length: int) -> bool:
        """Whether the template leaves half of a row for words."""
        return 2 * (len(self.opening) + len(self.between) + len(self.closing)) <= length


def find_chat_format(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None) -> ChatFormat | None:
    """None if there is no template, or none that takes a plain question and answer."""
    if tokenizer is None:
        return None
    question, answer = {"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}
    try:
        opening, _, rest = render(Chat([question, answer]), tokenizer).partition(_QUESTION)
        asked = render(Chat([question]), tokenizer, to_be_answered=True).partition(_QUESTION)[2]
        between, has_answer, closing = rest.partition(_ANSWER)
        if asked != render(Chat([question]), tokenizer).partition(_QUESTION)[2]:
            between = asked  # as users prompt it: a finished exchange may show an empty thought where this leaves room
        if not closing.strip():  # then a turn ends with the start of the next
            closing = (
                render(Chat([question, answer, question]), tokenizer).partition(_ANSWER)[2].partition(_QUESTION)[0]
            )
    except LadderError:
        return None
    ends, special = end_tokens(model, tokenizer), special_tokens(tokenizer)
    # A space before a word belongs to that word's token, which the model chooses.
    pieces = [encode_text(piece.strip(" "), tokenizer) for piece in (opening, between, closing)]
    form = ChatFormat(
        pieces[0], _from_ending(pieces[1], special), _from_ending(pieces[2], special) or [*ends[:1]], ends
    )
    return form if has_answer and form.opening and form.between and form.closing else None


def _from_ending(tokens: list[int], special: set[int]) -> list[int]:
    """Without a line break before the token that ends the turn. The model writes that itself, as it does others."""
    return tokens[next((place for place, token in enumerate(tokens[:_ENDING_TOKENS]) if token in special), 0) :]
