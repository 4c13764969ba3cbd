"""Having a model write whole exchanges in its own chat template."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace

from hf_ladder.data.chats import ChatFormat
from hf_ladder.data.generated.writer import Sample, Script, give

#: A self-written question takes at most this share of a row, which leaves room for the answer.
_QUESTION_SHARE = 1 / 3

#: What is added to the ending's logit by the end of a turn's room. A turn then stops at a place where the model
#: finds an ending plausible, where it would otherwise be cut off with none.
_FINAL_BONUS = 16.0

#: Answers drawn at 1 ramble, unlike those that users see.
_ANSWER_TEMPERATURE = 0.8


def converse(form: ChatFormat, length: int, prompts: Iterator[Sequence[int]] | None = None) -> Script:
    """Whole exchanges, one after another. With no `prompts` the model writes the questions too (Xu et al., 2024)."""
    room = length
    while True:
        if prompts is None:
            yield from give(form.opening)
            limit = round(length * _QUESTION_SHARE)
            room -= len(form.opening) + (yield from _turn(Sample(is_prompt=True), limit, form.between, form))
        else:
            prompt = next(prompts)
            yield from give(prompt)
            room -= len(prompt)
        # An answer with hardly any room is left to be cut by the row's end: a forced ending would be a false one.
        limit = max(room - len(form.closing), length // 4)
        room -= yield from _turn(Sample(_ANSWER_TEMPERATURE), limit, form.closing, form)


def _turn(sample: Sample, limit: int, after: list[int], form: ChatFormat) -> Generator[int | Sample, int, int]:
    """Up to `limit` sampled tokens, and then the template's tokens `after` them. Returns how many that makes."""
    endings = tuple(dict.fromkeys([after[0], *form.end_tokens]))
    for written in range(limit):
        token = yield replace(sample, endings=endings, bonus=_FINAL_BONUS * (written / limit) ** 2)
        if token == after[0]:
            yield from give(after[1:])
            return written + len(after)
    yield from give(after)
    return limit + len(after)
