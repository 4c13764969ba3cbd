"""Running a model only as far as its head, since the logits of all positions are far larger than the head's input."""

from contextlib import suppress
from typing import NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_ladder.errors import LadderError


class StopPass(Exception):
    """A hook raises this to end a forward pass once it has what it wants."""


class HeadPass(NamedTuple):
    #: The head's input: one vector for each token.
    hidden: Tensor
    #: Those of one token, if the pass ran to its end.
    logits: Tensor | None


def run_to_head(
    model: PreTrainedModel, ids: Tensor, *, wrapped: nn.Module | None = None, stop_there: bool = False
) -> HeadPass:
    """Run a model on `ids`, and return its head's input.

    Args:
        wrapped: what to call in the place of `model`, such as its DDP wrapper.
        stop_there: end the pass at the head. By default that runs on one token, since DDP, FSDP and offloading
            hooks need the pass to finish.
    """
    captured, logits = [], None

    def capture(head: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor]:
        captured.append(args[0])
        if stop_there:
            raise StopPass
        return (args[0][:1, -1:],)

    called = model if wrapped is None else wrapped
    with model.get_output_embeddings().register_forward_pre_hook(capture), suppress(StopPass):
        logits = called(input_ids=ids, use_cache=False)[0]
    if not captured:
        raise LadderError(f"{type(model).__name__} does not call its output head as a module.")
    if captured[0].shape[:-1] != ids.shape:
        raise LadderError(f"The head of {type(model).__name__} does not read one vector for each token.")
    return HeadPass(captured[0], logits)
