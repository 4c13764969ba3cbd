"""The form that a template gives an exchange, so that a model can write one: its turns, and its thoughts."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_ladder.data.chats import ENDING_TOKENS, encode_text
from hf_ladder.data.messages import Chat, Message
from hf_ladder.data.templates import ANSWER, QUESTION, THOUGHT, template_for
from hf_ladder.data.vocabulary import end_tokens, special_tokens
from hf_ladder.errors import LadderError

_QUESTION, _ANSWER = {"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}
#: What templates call the switch that turns thinking on and off.
_SWITCHES = ("enable_thinking", "thinking")
#: Such as `<think>`, `</seed:think>` and `[THINK]`.
_THOUGHT_TAG = re.compile(r"([<\[◁])/?((?:\w+:)?(?:think|thinking|thought|reasoning)[>\]▷])", re.IGNORECASE)
#: Marks that are not a tag and its closing form.
_CHANNEL_MARKS = "<|channel>thought", "<channel|>"
#: The mark that opens or closes a thought has at most this many tokens.
_MARK_TOKENS = 16


@dataclass(frozen=True)
class Thoughts:
    """The marks that a model puts around its reasoning. They are text, as one may take several tokens."""

    tokenizer: PreTrainedTokenizerBase
    opening: str
    closing: str
    closing_tokens: list[int]

    def are_open(self, tokens: Sequence[int], were_open: bool = False) -> bool:
        """Whether `tokens` end inside a thought. `were_open` holds unless the last few have a mark."""
        text = "".join(self.tokenizer.decode(list(tokens[-_MARK_TOKENS:])).split())
        after_closing = text.rpartition("".join(self.closing.split()))
        return self.opening in after_closing[2] or (were_open and not after_closing[1])


@dataclass(frozen=True)
class ChatFormat:
    """The template's tokens before a question, between it and the answer, and after the answer."""

    opening: list[int]
    between: list[int]
    closing: list[int]
    #: Other tokens with which the model may end a turn.
    end_tokens: tuple[int, ...]
    #: None for a model that does not think.
    thoughts: Thoughts | None = None
    #: The form with thinking switched the other way, if the template has such a switch.
    switched: "ChatFormat | None" = None

    def fits(self, length: int) -> bool:
        """Whether the template leaves half of a sequence for words."""
        return 2 * (len(self.opening) + len(self.between) + len(self.closing)) <= length


def find_chat_format(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None) -> ChatFormat | None:
    """The form of the model's chats, or None if it has no template that takes a plain question and answer."""
    try:
        return None if tokenizer is None else read_chat_format(model, tokenizer)
    except LadderError:
        return None


def read_chat_format(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> ChatFormat:
    """As `find_chat_format`, but where there is none, the error gives the template's reason."""
    thoughts = _find_thoughts(tokenizer)
    form = replace(_read_turns(model, tokenizer, {}), thoughts=thoughts)
    for is_on in (False, True) if thoughts else (False,):  # a thought with unknown marks could not be closed
        with suppress(LadderError):
            switched = replace(_read_turns(model, tokenizer, dict.fromkeys(_SWITCHES, is_on)), thoughts=thoughts)
            if switched != form:
                return replace(form, switched=switched)
    return form


def _render(
    messages: list[Message],
    tokenizer: PreTrainedTokenizerBase,
    switches: Mapping[str, bool],
    to_be_answered: bool = False,
) -> str:
    chat = Chat(messages, switches=switches)
    template = template_for(chat, tokenizer)
    return template.render(template.fit(chat), to_be_answered)


def _read_turns(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, switches: Mapping[str, bool]) -> ChatFormat:
    opening, has_question, rest = _render([_QUESTION, _ANSWER], tokenizer, switches).partition(QUESTION)
    between, has_answer, closing = rest.partition(ANSWER)
    if not has_question or not has_answer:
        raise LadderError("The model's chat template does not print both a question and its answer.")
    asked = _render([_QUESTION], tokenizer, switches, to_be_answered=True).partition(QUESTION)[2]
    if asked != _render([_QUESTION], tokenizer, switches).partition(QUESTION)[2]:
        between = asked  # as users prompt it: a finished exchange may show an empty thought where this leaves room
    if not closing.strip():  # then a turn ends with the start of the next
        closing = _render([_QUESTION, _ANSWER, _QUESTION], tokenizer, switches).partition(ANSWER)[2]
        closing = closing.partition(QUESTION)[0]
    ends, special = end_tokens(model, tokenizer), special_tokens(tokenizer)
    # A space before a word belongs to that word's token, which the model chooses.
    pieces = [encode_text(piece.strip(" "), tokenizer) for piece in (opening, between, closing)]
    form = ChatFormat(
        pieces[0], _from_ending(pieces[1], special), _from_ending(pieces[2], special) or [*ends[:1]], ends
    )
    if not (form.opening and form.between and form.closing):
        raise LadderError("The model's chat template does not show where a turn starts and ends.")
    return form


def _from_ending(tokens: list[int], special: set[int]) -> list[int]:
    """The tokens from the one that ends the turn. The model writes any line break before that itself."""
    return tokens[next((place for place, token in enumerate(tokens[:ENDING_TOKENS]) if token in special), 0) :]


def _find_thoughts(tokenizer: PreTrainedTokenizerBase) -> Thoughts | None:
    """The marks that the template prints around a thought, or else a tag for one in the template or the vocabulary."""
    text = _render([_QUESTION, _ANSWER | {"reasoning_content": THOUGHT}], tokenizer, {}).partition(QUESTION)[2]
    before, _, after = text.partition(THOUGHT)
    opening, closing = re.search(r"[<\[]?[^<\[\s]+$", before.rstrip()), after.partition(ANSWER)[0].strip()
    known = " ".join([str(tokenizer.chat_template), *map(str, tokenizer.added_tokens_decoder.values())])
    if opening and closing:
        marks = opening[0], closing
    elif tag := _THOUGHT_TAG.search(known):
        marks = tag[1] + tag[2], f"{tag[1]}/{tag[2]}"
    elif _CHANNEL_MARKS[1] in known:
        marks = _CHANNEL_MARKS
    elif tokenizer.convert_tokens_to_ids("</think>") not in (None, tokenizer.unk_token_id):
        marks = "<think>", "</think>"
    else:
        return None
    return Thoughts(tokenizer, *marks, encode_text(marks[1], tokenizer))
