"""Having a model write sequences of tokens, each by a script that mixes given tokens with sampled ones."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel

from hf_ladder.data.sequences import Sequences
from hf_ladder.errors import LadderError
from hf_ladder.models.memory import cache_values, free_bytes
from hf_ladder.models.modes import swapped_generation_config
from hf_ladder.models.placement import input_device
from hf_ladder.utils.distributed import ALONE, Ranks
from hf_ladder.utils.linalg import require_finite
from hf_ladder.utils.seeds import draw, keyed_uniforms

#: More sequences at once use the processor better, but each holds a cache of keys and values.
_AT_ONCE = {"cpu": 32, "cuda": 128}
#: All but cuDNN's, which is planned anew for each length, and so for each token.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
#: Those caches may take this share of a device's free memory.
CACHE_SHARE = 0.5


@dataclass(frozen=True)
class Sample:
    """Asks for a token drawn from the model's predictions."""

    temperature: float = 1.0
    #: Tokens that end a turn. Whichever is drawn, the first is written.
    endings: tuple[int, ...] = ()
    #: Added to their logits.
    bonus: float = 0.0
    #: Tokens that are never drawn.
    banned: tuple[int, ...] = ()
    #: Tokens whose logits are raised by `favour`.
    favoured: Tensor | None = None
    favour: float = 0.0
    #: Whether the model is writing in a user's place.
    is_prompt: bool = False


_PLAIN = Sample()

#: Yields, for each position without end, a token or a `Sample`. It is sent the token that was written.
Script = Generator[int | Sample, int, None]


class CannotWrite(LadderError):
    """The model runs on whole sequences, but its `generate` fails."""


def sequences_at_once(device: torch.device) -> int:
    return _AT_ONCE["cuda" if device.type == "cuda" else "cpu"]


def give(tokens: Sequence[int]) -> Script:
    for token in tokens:  # noqa: UP028  # a list's iterator cannot be sent anything
        yield token


def go_on_from(prompt: Sequence[int], sample: Sample = _PLAIN) -> Script:
    """A script that gives the prompt and then samples, even past an end token, so that nothing needs padding."""
    yield from give(prompt)
    while True:
        yield sample


@dataclass(frozen=True)
class Writer:
    model: PreTrainedModel
    seed: int
    ranks: Ranks = ALONE
    #: Called with the number of tokens that this process has just written.
    on_tokens: Callable[[int], None] = lambda count: None

    def write(self, scripts: Sequence[Script], length: int, *key: str, at_once: int | None = None) -> Sequences:
        """One sequence for each script. Only the seed, the `key` and its place decide a sample's random draw."""
        ids = torch.zeros(len(scripts), length, dtype=torch.long)
        is_prompt = torch.zeros_like(ids)
        own = self.ranks.share(torch.arange(len(scripts)))
        cache_bytes = length * cache_values(self.model) * self.model.dtype.itemsize
        room = int(CACHE_SHARE * free_bytes(input_device(self.model)))
        at_once = max(1, min(at_once or sequences_at_once(input_device(self.model)), room // max(1, cache_bytes)))
        for start in range(0, len(own), at_once):
            numbers = own[start : start + at_once]
            uniforms = keyed_uniforms(self.seed, *key, numbers=numbers, length=length).to(input_device(self.model))
            drafts = [_Draft(scripts[number]) for number in numbers]
            self._finish(drafts, uniforms, length)
            ids[numbers] = torch.tensor([draft.tokens for draft in drafts])
            is_prompt[numbers] = torch.tensor([draft.is_prompt for draft in drafts]).long()
        return Sequences(self.ranks.sum(ids), self.ranks.sum(is_prompt).bool())

    def _finish(self, drafts: Sequence["_Draft"], uniforms: Tensor, length: int) -> None:
        """Write the drafts to their end. If a GPU runs out of memory, each half goes on alone from where it was."""
        try:
            self._generate(_Director(drafts, uniforms, self.on_tokens), length)
            return
        except torch.OutOfMemoryError:
            if len(drafts) == 1:
                raise
        for half in (slice(len(drafts) // 2), slice(len(drafts) // 2, None)):
            if len(drafts[half][0].tokens) < length:
                self._finish(drafts[half], uniforms[half], length)

    def _generate(self, director: "_Director", length: int) -> None:
        prompt = director.prompt(length - 1).to(input_device(self.model))
        # The checkpoint's settings would fill any that are left open here: end tokens, penalties, beams.
        settings = GenerationConfig(max_new_tokens=length - prompt.shape[1], use_cache=True)
        processors = LogitsProcessorList([director])
        try:
            with swapped_generation_config(self.model, settings), sdpa_kernel(_ATTENTION_KERNELS):
                self.model.generate(prompt, attention_mask=torch.ones_like(prompt), logits_processor=processors)
        except (LadderError, torch.OutOfMemoryError):
            raise
        except (RuntimeError, LookupError, ValueError, TypeError, AttributeError) as error:
            raise CannotWrite(f"The model fails to write its own text ({error!r}).") from error


class _Draft:
    """A sequence as far as it is written, and what its script asks for next."""

    def __init__(self, script: Script) -> None:
        self._script = script
        self.request = next(script)
        self.tokens: list[int] = []
        self.is_prompt: list[bool] = []

    def add(self, token: int) -> None:
        self.tokens.append(token)
        self.is_prompt.append(isinstance(self.request, int) or self.request.is_prompt)
        self.request = self._script.send(token)


class _Director:
    """A logits processor that makes greedy decoding follow the scripts. Sequences thus differ without any padding."""

    def __init__(self, drafts: Sequence[_Draft], uniforms: Tensor, on_tokens: Callable[[int], None]) -> None:
        self._drafts = drafts
        self._uniforms = uniforms
        self._on_tokens = on_tokens

    def prompt(self, longest: int) -> Tensor:
        """The positions so far, and more until a script asks for a sample. They take one pass together."""
        while len(self._drafts[0].tokens) < longest:
            given = [draft.request for draft in self._drafts if isinstance(draft.request, int)]
            if len(given) < len(self._drafts):
                break
            self._advance(given)
        return torch.tensor([draft.tokens for draft in self._drafts])

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        uniforms = self._uniforms[:, ids.shape[1]].to(scores.device)
        for draft, logits in zip(self._drafts, scores, strict=True):
            if not isinstance(sample := draft.request, Sample):
                continue
            if sample.temperature != 1:
                logits /= sample.temperature
            for token in sample.endings:
                logits[token] += sample.bonus
            for token in sample.banned:
                logits[token] = -torch.inf
            if sample.favoured is not None:
                logits[sample.favoured] += sample.favour
        probabilities = scores.softmax(-1)
        require_finite(probabilities, "The model's predictions")
        drawn = draw(probabilities, uniforms).tolist()
        picks = [_pick(draft.request, token) for draft, token in zip(self._drafts, drawn, strict=True)]
        self._advance(picks)
        return scores.zero_().scatter_(1, torch.tensor(picks, device=scores.device)[:, None], 1.0)

    def _advance(self, tokens: Sequence[int]) -> None:
        for draft, token in zip(self._drafts, tokens, strict=True):
            draft.add(token)
        self._on_tokens(len(tokens))


def _pick(request: int | Sample, drawn: int) -> int:
    if isinstance(request, int):
        return request
    return request.endings[0] if drawn in request.endings else drawn
