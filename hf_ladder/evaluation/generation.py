"""What a model writes when it is left to go on: whether its answers end, and whether they loop."""

import hashlib
from collections import Counter
from collections.abc import Sequence

import torch
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from hf_ladder.data.chat_format import find_chat_format
from hf_ladder.data.vocabulary import end_tokens, special_tokens
from hf_ladder.evaluation.corpora import Corpus
from hf_ladder.family.entries import GenerationRow, ScoreRow, ShownAnswer
from hf_ladder.models.architecture import context_length
from hf_ladder.models.modes import swapped_generation_config
from hf_ladder.models.placement import input_device

NEW_TOKENS = 256
#: An answer loops if some run of this many tokens is in it this many times.
_LOOP_TOKENS, _LOOP_REPEATS = 10, 3
_SAMPLES = 3
_PROMPTS_AT_ONCE = 25


def generation_scores(
    model: PreTrainedModel, scored: ScoreRow, tokenizer: PreTrainedTokenizerBase, corpus: Corpus, batch_size: int | None
) -> GenerationRow:
    """Greedy answers, with none of the checkpoint's penalties, which would hide the loops."""
    stops = set(end_tokens(model, tokenizer))
    if corpus.is_chat and (form := find_chat_format(model, tokenizer)):
        stops |= set(form.closing[:1]) & special_tokens(tokenizer)
    order = sorted(range(len(corpus.prompts)), key=lambda number: len(corpus.prompts[number]))
    size = batch_size or _PROMPTS_AT_ONCE
    answers: dict[int, list[int]] = {}
    for start in range(0, len(order), size):
        numbers = order[start : start + size]
        answers |= dict(zip(numbers, _answer(model, [corpus.prompts[n] for n in numbers], stops), strict=True))
    samples = [
        ShownAnswer(prompt=tokenizer.decode(corpus.prompts[number]), answer=tokenizer.decode(answers[number]))
        for number in range(min(_SAMPLES, len(answers)))
    ]
    return {
        **scored,
        "data": corpus.name,
        "prompts": len(answers),
        "ended": sum(answer[-1] in stops for answer in answers.values()) / len(answers),
        "looped": sum(map(loops, answers.values())) / len(answers),
        "sha256": hashlib.sha256(repr(corpus.prompts).encode()).hexdigest(),
        "samples": samples,
    }


def loops(tokens: Sequence[int]) -> bool:
    runs = Counter(tuple(tokens[start : start + _LOOP_TOKENS]) for start in range(len(tokens) - _LOOP_TOKENS + 1))
    return max(runs.values(), default=0) >= _LOOP_REPEATS


def _answer(model: PreTrainedModel, prompts: list[list[int]], stops: set[int]) -> list[list[int]]:
    """Each prompt's new tokens, up to and with its first stop."""
    longest, context = max(map(len, prompts)), context_length(model.config)
    room = NEW_TOKENS if context is None else min(NEW_TOKENS, context - longest)
    if room < NEW_TOKENS and len(prompts[0]) < longest:  # padding must not take room from the shorter prompts
        return [answer for prompt in prompts for answer in _answer(model, [prompt], stops)]
    filler = min(stops, default=0)
    ids = torch.tensor([[filler] * (longest - len(prompt)) + prompt for prompt in prompts], device=input_device(model))
    is_real = torch.tensor([[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=ids.device)
    settings = GenerationConfig(
        max_new_tokens=room, eos_token_id=sorted(stops) or None, pad_token_id=filler, use_cache=True
    )
    with swapped_generation_config(model, settings):
        written = model.generate(ids, attention_mask=is_real)[:, longest:].tolist()
    return [_up_to_first_stop(row, stops) for row in written]


def _up_to_first_stop(tokens: list[int], stops: set[int]) -> list[int]:
    for place, token in enumerate(tokens):
        if token in stops:
            return tokens[: place + 1]
    return tokens
