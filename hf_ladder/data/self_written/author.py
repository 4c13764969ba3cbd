"""The kinds of text that a model writes for itself: plain text, chats, and samples seeded across its vocabulary."""

import logging
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import cycle

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_ladder.data.chat_format import ChatFormat, find_chat_format, read_chat_format
from hf_ladder.data.self_written.conversations import converse
from hf_ladder.data.self_written.rare_tokens import find_rare_tokens, split_characters, tokens_to_scan, with_pieces
from hf_ladder.data.self_written.writer import Sample, Script, Writer, go_on_from, sequences_at_once
from hf_ladder.data.sequences import Kinds, Sequences
from hf_ladder.data.vocabulary import (
    SIGNS,
    WORDS,
    Groups,
    draw_seeds,
    first_token,
    group_tokens,
    special_tokens,
    start_tokens,
)
from hf_ladder.errors import LadderError
from hf_ladder.models.architecture import context_length
from hf_ladder.models.forward import run_to_head
from hf_ladder.models.placement import input_device
from hf_ladder.utils.distributed import ALONE, Ranks
from hf_ladder.utils.linalg import fast_matmuls
from hf_ladder.utils.seeds import keyed_random, keyed_uniforms

logger = logging.getLogger(__name__)

#: A seeded sample soon drifts back to the model's usual text, so a sequence is made of several short ones.
_SEEDED_TOKENS = 64
#: Added to the logits of the seed's group, which delays that drift. With much more, samples are no longer text.
_GROUP_FAVOUR = 2.0
#: Samples in a sequence of plain text. Short ones are quicker and more varied, but teach less of long contexts.
_TEXT_PIECES = 2
#: One in so many samples of plain text opens a block of code, which a model seldom does unasked.
_SAMPLES_PER_CODE_BLOCK = 6
#: A model with fewer parameters has a small cache, and writes more sequences at once.
_SMALL_MODEL = 500_000_000
#: A continuation starts from this many tokens of the user's data.
_SNIPPET_TOKENS = 16
_CHARACTERS_PER_RARE_TOKEN = 2
#: Whoever asks for shorter sequences than this expects no chats in them, and is not warned.
_SHORTEST_CHAT = 128
#: Held-out samples of each kind, and the lengths to try. More would measure a rung better, but every rung runs them.
_HELD_OUT_SAMPLES = 8
_HELD_OUT_LENGTHS = (128, 256, 512)
#: About, for planning: the held-out tokens of one kind, which are scored together, and those of all the kinds.
SCORED_AT_ONCE = _HELD_OUT_SAMPLES * _HELD_OUT_LENGTHS[0]
HELD_OUT_TOKENS = 4 * SCORED_AT_ONCE
#: For progress, a token that is only read counts as this much of one that is written.
SCAN_COST = 0.25


class Author:
    """Has a model write each kind of text. That depends on the seed and the `purpose`, so no text serves two."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase | None,
        seed: int,
        purpose: str,
        ranks: Ranks = ALONE,
        on_tokens: Callable[[float], None] = lambda tokens: None,
    ) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._seed = seed
        self._purpose = purpose
        self._ranks = ranks
        self._on_tokens = on_tokens
        self._writer = Writer(model, seed, ranks, lambda tokens: on_tokens(tokens * ranks.count))
        self._has_chat_template = bool(getattr(tokenizer, "chat_template", None))
        # Some models read a few more tokens than they write.
        self._vocabulary = min(len(end.weight) for end in (model.get_input_embeddings(), model.get_output_embeddings()))

    def from_start_token(self, count: int, length: int) -> Sequences:
        """Plain samples, as other pruners' self-calibration has them. Stock products keep them the same bit for bit."""
        if (start := first_token(self._model, self._tokenizer)) is None:
            uniforms = keyed_uniforms(self._seed, "generate", numbers=torch.arange(count), length=length)
            prompts = (uniforms[:, :1] * self._vocabulary).long().tolist()
        else:
            prompts = [[start]] * count
        return self._writer.write([go_on_from(prompt) for prompt in prompts], length, "generate")

    def text(self, count: int, length: int, kind: str = "text") -> Sequences:
        scripts = self._text_scripts(count * _TEXT_PIECES, kind)
        if fence := self._code_fence:
            for place in range(2, len(scripts), _SAMPLES_PER_CODE_BLOCK):
                scripts[place] = self._go_on_from(fence)
        return self._write_in_pieces(scripts, count, length, kind)

    def chats(self, count: int, length: int) -> Kinds:
        """Whole exchanges, as the kind "chat". If the template allows none, there is no kind, and a warning."""
        if form := self._chat_format(length):
            return {"chat": self._write(_chat_scripts(form, count, length), length, "chat")} if count else {}
        if self._has_chat_template:
            try:
                read_chat_format(self._model, self._tokenizer)
            except LadderError as error:
                logger.warning("The model writes no chats for itself. %s", error)
            else:
                if length >= _SHORTEST_CHAT:
                    logger.warning("The model writes no chats for itself: no exchange fits in %d tokens.", length)
        return {}

    def answers(self, prompts: Sequence[Sequence[int]], count: int, length: int, kind: str = "answers") -> Sequences:
        """Answer prompts. Each sequence starts with its own, while there are enough, and goes on with spare ones."""
        try:
            form = read_chat_format(self._model, self._tokenizer)
        except LadderError as error:
            raise LadderError(f"The model cannot answer the data's prompts: give the answers too. {error}") from None
        spare = prompts[count:] or prompts
        scripts = []
        for number in range(count):
            own = [prompts[number % len(prompts)], *(spare[(number + 1) % len(spare) :: count])]
            scripts.append(converse(form, length, cycle(own)))
        return self._write(scripts, length, kind)

    def seeded(self, count: int, length: int) -> Sequences:
        pieces = math.ceil(length / _SEEDED_TOKENS)
        # Plain text starts from words already.
        groups = {name: tokens for name, tokens in self._groups.items() if name != WORDS} or self._groups
        return self._write_in_pieces(self._seeded_scripts(groups, count * pieces, "seeded"), count, length, "seeded")

    def continuations(self, given: Tensor, count: int) -> Sequences:
        """More text like the `given` sequences, each sample going on from a few of their tokens."""
        draws, length = self._draws("continued"), given.shape[1]
        size = max(1, min(_SNIPPET_TOKENS, length // (2 * _TEXT_PIECES)))
        scripts = []
        for sample in range(count * _TEXT_PIECES):
            offset = draws.randint(0, length - size)
            scripts.append(self._go_on_from(given[sample % len(given), offset : offset + size].tolist()))
        return self._write_in_pieces(scripts, count, length, "continued")

    def rare_tokens(self, length: int, scanned_tokens: int) -> Tensor:
        """The tokens on which the model is most unusual, found in sequences of this length."""

        def run(ids: Tensor) -> Tensor:
            self._on_tokens(ids.numel() * self._ranks.count * SCAN_COST)
            return run_to_head(self._model, ids.to(input_device(self._model))).hidden

        draws = self._draws("rare")
        tokens = tokens_to_scan(self._groups, max(scanned_tokens, len(self._groups)), draws)
        with fast_matmuls(input_device(self._model)):
            return find_rare_tokens(tokens, self._start, length, run, self._ranks)

    def with_rare_tokens(self, text: Tensor, rare: Tensor, count: int) -> Sequences:
        """Copies of some sequences of `text`, with `rare` tokens and characters of several tokens put in."""
        draws = self._draws("rare rows")
        pieces = rare[:, None].tolist()
        if self._tokenizer is not None:
            characters = split_characters(self._tokenizer, _CHARACTERS_PER_RARE_TOKEN * len(rare), draws)
            pieces += [tokens for tokens in characters if max(tokens) < self._vocabulary]
        return with_pieces(text, pieces, count, draws)

    def starting_with(self, rare: Tensor, sequences: Sequences, kind: str) -> Sequences:
        """Start every other sequence with a `rare` token, since a model treats its first token unlike any other."""
        ids = sequences.ids.clone()
        if not self._start:
            ids[::2, 0] = rare[self._draws(f"{kind} starts").choices(range(len(rare)), k=len(ids[::2]))]
        return Sequences(ids, sequences.is_prompt)

    def held_out(self) -> Kinds:
        """A few samples of each kind of text that a user may care about, to measure a rung on."""
        count, groups = _HELD_OUT_SAMPLES, self._groups
        # They are as short as the chat template allows.
        length = next((each for each in _HELD_OUT_LENGTHS if self._chat_format(each)), _HELD_OUT_LENGTHS[0])
        # Some models count their positions from two, and so take two tokens fewer than their config says.
        length = max(2, min(length, (context_length(self._model.config) or length + 2) - 2))
        scripts = {"plain text": self._text_scripts(count, "text")}
        if form := self._chat_format(length):
            scripts["chat"] = _chat_scripts(form, count, length)
        others = {name: tokens for name, tokens in groups.items() if name not in (WORDS, SIGNS)}
        if SIGNS in groups:
            scripts["code and signs"] = self._seeded_scripts({SIGNS: groups[SIGNS]}, count, "signs")
        if others:
            kind = "seeded text" if self._tokenizer is None else "other scripts"
            scripts[kind] = self._seeded_scripts(others, count, "scripts")
        sequences = self._write([script for kind in scripts.values() for script in kind], length, "all")
        return {kind: sequences[place * count : (place + 1) * count] for place, kind in enumerate(scripts)}

    @cached_property
    def _groups(self) -> Groups:
        return group_tokens(self._tokenizer, self._vocabulary)

    @cached_property
    def _start(self) -> list[int]:
        """What every text must begin with. With no tokenizer to ask, the model's start token is the safe guess."""
        if self._tokenizer is not None:
            return start_tokens(self._tokenizer)
        token = first_token(self._model, None)
        return [] if token is None else [token]

    @cached_property
    def _code_fence(self) -> list[int]:
        """What opens a block of code in Markdown. Empty if the model has no tokens for it."""
        if self._tokenizer is None:
            return []
        tokens = self._tokenizer("```", add_special_tokens=False)["input_ids"]
        is_known = all(token != self._tokenizer.unk_token_id and token < self._vocabulary for token in tokens)
        return tokens if is_known else []

    @cached_property
    def _turn_endings(self) -> tuple[int, ...]:
        form = find_chat_format(self._model, self._tokenizer)
        if form is None:
            return ()
        return tuple(sorted({form.closing[0], *form.end_tokens} & special_tokens(self._tokenizer)))

    def _chat_format(self, length: int) -> ChatFormat | None:
        """The form of the chats that fit in `length` tokens, if any do."""
        form = find_chat_format(self._model, self._tokenizer)
        fitting = [each for each in (form, form and form.switched) if each and each.fits(length)]
        return replace(fitting[0], switched=fitting[1] if fitting[1:] else None) if fitting else None

    def _go_on_from(self, tokens: list[int], favoured: Tensor | None = None) -> Script:
        # Left to itself, a chat model would soon end the text as if it were a turn, and chat from there on.
        sample = Sample(banned=self._turn_endings, favoured=favoured, favour=_GROUP_FAVOUR)
        return go_on_from(self._start + tokens, sample)

    def _text_scripts(self, count: int, kind: str) -> list[Script]:
        """Scripts for plain text. Half start from a word; all do if the start token would lead to a chat."""
        words = self._groups.get(WORDS) or range(self._vocabulary)
        draws, first = self._draws(kind), first_token(self._model, self._tokenizer)
        scripts = []
        for number in range(count):
            if first is None or self._has_chat_template or number % 2 == 1:
                scripts.append(self._go_on_from([draws.choice(words)]))
            else:
                scripts.append(go_on_from([first]))
        return scripts

    def _seeded_scripts(self, groups: Groups, count: int, kind: str) -> list[Script]:
        members = {name: torch.tensor(tokens, device=input_device(self._model)) for name, tokens in groups.items()}
        members.pop(SIGNS, None)  # code needs its words
        return [
            self._go_on_from(seed, members.get(name)) for name, seed in draw_seeds(groups, count, self._draws(kind))
        ]

    def _draws(self, kind: str) -> random.Random:
        return keyed_random(self._seed, self._purpose, kind)

    def _write_in_pieces(self, scripts: Sequence[Script], count: int, length: int, kind: str) -> Sequences:
        """`count` sequences, each of several samples side by side."""
        pieces = len(scripts) // count
        samples = self._write(scripts, max(2, math.ceil(length / pieces)), kind, pieces)
        return Sequences(samples.ids.view(count, -1), samples.is_prompt.view(count, -1))[:, :length]

    def _write(self, scripts: Sequence[Script], length: int, kind: str, pieces: int = 1) -> Sequences:
        most = sequences_at_once(input_device(self._model)) * pieces  # shorter samples have smaller caches
        if self._model.num_parameters() < _SMALL_MODEL:
            most *= 2
        # So that the last batch is no small remainder.
        batches = math.ceil(len(scripts) / (most * self._ranks.count))
        at_once = math.ceil(len(scripts) / (batches * self._ranks.count))
        with fast_matmuls(input_device(self._model)):
            return self._writer.write(scripts, length, self._purpose, kind, at_once=at_once)


def _chat_scripts(form: ChatFormat, count: int, length: int) -> list[Script]:
    """Scripts for chats. If the template can switch thinking on and off, every other one has it the other way."""
    forms = cycle([form, form.switched or form])
    return [converse(next(forms), length) for _ in range(count)]


def held_out_sequences(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase | None,
    ranks: Ranks = ALONE,
    on_tokens: Callable[[float], None] = lambda tokens: None,
) -> Kinds:
    """The text that measures a rung. It does not depend on a run's settings, so that runs can be compared."""
    return Author(model, tokenizer, 0, "held out", ranks, on_tokens).held_out()
