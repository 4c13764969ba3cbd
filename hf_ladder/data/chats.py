"""Finding the assistant's words among a conversation's tokens."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace

from transformers import PreTrainedTokenizerBase

from hf_ladder.data.messages import REASONING_KEYS, Chat, Message
from hf_ladder.data.templates import ANSWER, Template, template_for
from hf_ladder.data.values import Beside, is_metadata, unused
from hf_ladder.data.vocabulary import special_tokens
from hf_ladder.errors import LadderError

#: The token that ends a turn comes within this many tokens of the turn's text.
ENDING_TOKENS = 3
#: Put after a message's last word, with its place in the chat, to find the message in the template's text.
_TAG = re.compile(r"@~(\d+)~@")
#: How a text is split into tokens depends on fewer characters before it than this.
_CONTEXT_CHARACTERS = 64
_KNOWN_KEYS = ("role", "content", "name", "tool_calls", *REASONING_KEYS)


def encode_text(text: str, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def encode_prompt(chat: Chat, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The tokens up to where the last answer begins."""
    template = template_for(chat, tokenizer)
    require_keys_read(chat, template.source)
    chat = template.fit(chat).before_last_answer()
    _require_all_shown(chat, template, to_be_answered=True)
    return encode_text(template.render(chat, to_be_answered=True), tokenizer)


def encode_chat(chat: Chat, tokenizer: PreTrainedTokenizerBase) -> tuple[list[int], list[bool]]:
    """The tokens, and for each whether it is part of the prompt: not the assistant's words or their ending."""
    template = template_for(chat, tokenizer)
    require_keys_read(chat, template.source)
    chat = template.fit(chat)
    _require_all_shown(chat, template)
    text = template.render(chat)
    ids = encode_text(text, tokenizer)
    is_prompt, special = [True] * len(ids), special_tokens(tokenizer)
    for start, end in _answer_spans(chat, template, text):
        following = ids[end : end + ENDING_TOKENS]
        end += next((offset + 1 for offset, token in enumerate(following) if token in special), len(following[:1]))
        is_prompt[start:end] = [False] * len(ids[start:end])
    return ids, is_prompt


def _require_all_shown(chat: Chat, template: Template, to_be_answered: bool = False) -> None:
    """Refuse a chat of which the template would skip a message."""
    with_words = [place for place, message in enumerate(chat.messages) if message["content"].strip()]
    shown = set(map(int, _TAG.findall(template.render(_tagged(chat, set(with_words)), to_be_answered))))
    for role in (chat.messages[place]["role"] for place in with_words if place not in shown):
        raise unused(f"The model's chat template drops a message with the role {role!r}.", role, "prompt")


def require_keys_read(chat: Chat, template_source: str) -> None:
    """Refuse a chat in which a message has a key that the template does not read, unless it is plainly metadata."""
    has_answer = bool(chat.answers)
    for message in chat.messages:
        is_blank = message["role"] == "assistant" and not (message["content"] or "tool_calls" in message)
        beside, use = (Beside.DOCUMENT, "text") if has_answer and not is_blank else (Beside.PROMPT, "answer")
        for key, value in message.items():
            is_read = key in _KNOWN_KEYS or re.search(rf"""[.'"]{re.escape(str(key))}\b""", template_source)
            if not is_read and not is_metadata(str(key), value, beside):
                raise unused(f"A message has the key {key!r}, which the chat template does not read.", key, use)


def _tagged(chat: Chat, places: Collection[int]) -> Chat:
    def with_tag(message: Message, place: int) -> Message:
        words = message["content"].rstrip()
        return message | {"content": f"{words}@~{place}~@{message['content'][len(words) :]}"}

    return replace(chat, messages=[with_tag(m, n) if n in places else m for n, m in enumerate(chat.messages)])


def _answer_spans(chat: Chat, template: Template, text: str) -> Iterator[tuple[int, int]]:
    """Where each answer's tokens start and end.

    Few templates mark an answer, so it is found as the tokens that change when the message is replaced. All the
    answers are replaced at once. The two texts are cut just before each answer's turn, and compared piece by piece.
    """
    if not chat.answers:
        return
    # Words that come with a call are printed before it, so a cut there would part the two.
    cuts = {place - 1 for place in chat.answers[1:] if "tool_calls" not in chat.messages[place - 1]}
    tagged = template.render(_tagged(chat, cuts)) if cuts else text
    other = _with_stand_ins(chat, template, set(chat.answers), cuts)
    common = set(_TAG.findall(tagged)) & set(_TAG.findall(other))
    pieces, other_pieces = _cut(tagged, common), _cut(other, common)
    if "".join(pieces) == text and len(pieces) == len(other_pieces):
        yield from _changed_spans(pieces, other_pieces, template.tokenizer)
        return
    for place in chat.answers:  # the template goes by how a message ends, so tags mislead it
        yield from _changed_spans([text], [_with_stand_ins(chat, template, {place}, ())], template.tokenizer)


def _with_stand_ins(chat: Chat, template: Template, places: Collection[int], cuts: Collection[int]) -> str:
    """The chat's text, with a stand-in for each answer at `places`, and a tag at each of the `cuts`."""

    def render(keeps_calls: bool) -> str:
        messages = list(chat.messages)
        for place in places:
            if keeps_calls and "tool_calls" in messages[place]:
                call = messages[place]["tool_calls"][0] | {"id": "standinid"}
                function = {"name": ANSWER, "arguments": {}}
                call = call | ({"function": function} if "function" in call else function)
                messages[place] = {"role": "assistant", "content": "", "tool_calls": [call]}
            else:
                messages[place] = {"role": "assistant", "content": ANSWER}
        return template.render(_tagged(replace(chat, messages=messages), cuts))

    try:
        return render(keeps_calls=False)
    except LadderError:  # some templates take a tool's result only after a call
        return render(keeps_calls=True)


def _cut(text: str, tags: Collection[str]) -> list[str]:
    """The pieces between the given tags, with no tag left in them."""
    return _TAG.split(_TAG.sub(lambda tag: tag[0] if tag[1] in tags else "", text))[::2]


def _changed_spans(
    pieces: list[str], other_pieces: list[str], tokenizer: PreTrainedTokenizerBase
) -> Iterator[tuple[int, int]]:
    """For each piece of a text, the tokens that differ from the other piece's, as places in the whole text's."""
    tokens_before, context = 0, ""
    for piece, other_piece in zip(pieces, other_pieces, strict=True):
        offset = tokens_before - len(encode_text(context, tokenizer))
        ids, other = encode_text(context + piece, tokenizer), encode_text(context + other_piece, tokenizer)
        start = _common_length(ids, other)
        if piece != other_piece:
            yield offset + start, offset + len(ids) - _common_length(ids[start:][::-1], other[start:][::-1])
        tokens_before, context = offset + len(ids), (context + piece)[-_CONTEXT_CHARACTERS:]


def _common_length(first: list[int], second: list[int]) -> int:
    pairs = zip(first, second, strict=False)
    return next((place for place, (one, other) in enumerate(pairs) if one != other), min(len(first), len(second)))
