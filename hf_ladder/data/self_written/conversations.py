"""Having a model write whole exchanges in its own chat template."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace

from hf_ladder.data.chat_format import ChatFormat, Thoughts
from hf_ladder.data.self_written.writer import Sample, Script, give

#: A self-written question takes at most this share of a sequence, which leaves room for the answer.
_QUESTION_SHARE = 1 / 3
#: What is added to the ending's logit by the end of a turn's room. A turn then stops at a place where the model
#: finds an ending plausible, where it would otherwise be cut off with none.
_FINAL_BONUS = 16.0
#: The end of a thought is favoured in the same way, by this share of the turn's room. The answer has the rest.
_THOUGHT_SHARE = 2 / 3
#: Answers drawn at 1 ramble, unlike those that users see.
_ANSWER_TEMPERATURE = 0.8


def converse(form: ChatFormat, length: int, prompts: Iterator[Sequence[int]] | None = None) -> Script:
    """Whole exchanges, one after another. With no `prompts` the model writes the questions too (Xu et al., 2024)."""
    room = length
    while True:
        if prompts is None:
            yield from give(form.opening)
            limit = round(length * _QUESTION_SHARE)
            room -= len(form.opening) + (yield from _turn(Sample(is_prompt=True), limit, [], form.between, form))
            header = form.between
        else:
            prompt = list(next(prompts))
            yield from give(prompt)
            room -= len(prompt)
            header = _header(prompt, form)
        # An answer with hardly any room is left to be cut by the sequence's end: a forced ending would be a false one.
        limit = max(room - len(form.closing), length // 4)
        room -= yield from _turn(Sample(_ANSWER_TEMPERATURE), limit, header, form.closing, form)


def _header(prompt: list[int], form: ChatFormat) -> list[int]:
    """The template's tokens at the end of a prompt, without the user's words, which may speak of a thought's marks."""
    tail = prompt[-max(len(each.between) for each in (form, form.switched or form)) :]
    return tail[tail.index(form.between[0]) :] if form.between[0] in tail else tail


def _turn(
    sample: Sample, limit: int, header: list[int], after: list[int], form: ChatFormat
) -> Generator[int | Sample, int, int]:
    """About `limit` sampled tokens at most, and then the template's tokens `after` them. Returns how many that makes.

    The turn never ends inside a thought, which the template may have opened in the `header`, or the model itself.
    """
    endings, thoughts = tuple(dict.fromkeys([after[0], *form.end_tokens])), form.thoughts
    tokens, words = list(header), 0
    thinking = limit * _THOUGHT_SHARE
    while True:
        if thoughts and thoughts.are_open(tokens):
            start = len(tokens)
            yield from _think(sample, thinking, tokens, endings, thoughts)
            # The answer starts anew, in the room that is left, and is not cut off at once if there is none.
            limit, words = max(limit - words - (len(tokens) - start), round(thinking / 2), 1), 0
        elif words == limit:
            yield from give(after)
            break
        elif (token := (yield replace(sample, endings=endings, bonus=_bonus(words, limit)))) == after[0]:
            yield from give(after[1:])
            break
        else:
            tokens.append(token)
            words += 1
    return len(tokens) - len(header) + len(after)


def _think(sample: Sample, room: float, tokens: list[int], endings: tuple[int, ...], thoughts: Thoughts) -> Script:
    """Add to `tokens` until the model closes its thought. If it never does, the sequence's end cuts it."""
    closing = thoughts.closing_tokens
    banned = tuple(token for token in endings if token not in closing)
    # The first of several tokens, such as `</`, has other uses, so only a mark of one token is favoured.
    sample = replace(sample, banned=banned, endings=tuple(closing) if len(closing) == 1 else ())
    start = len(tokens)
    while thoughts.are_open(tokens, were_open=True):
        tokens.append((yield replace(sample, bonus=_bonus(len(tokens) - start, room))))


def _bonus(written: int, room: float) -> float:
    return _FINAL_BONUS * (written / room) ** 2 if written < room else _FINAL_BONUS
