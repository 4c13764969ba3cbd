"""Running a model on the calibration sequences: whole, or block by block."""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from hf_ladder.calibration.taps import InputObserver, Locator, Precision, Taps
from hf_ladder.calibration.tracing import CallLog, run_checked, trial_sequence
from hf_ladder.errors import LadderError
from hf_ladder.models.architecture import find_blocks
from hf_ladder.models.forward import StopPass, run_to_head
from hf_ladder.models.placement import head_device
from hf_ladder.models.targets import Part, Target
from hf_ladder.utils.distributed import ALONE, Ranks


class Runner:
    """Runs the model on sequences of token `ids`, which go by number.

    It always calls the model's own `forward`, so that each block gets the arguments that are meant for it. Every
    statistic is a sum over `batches` and then over `ranks`. With `offload`, a backward pass runs each block again,
    and the blocks' inputs wait for it on the CPU.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        targets: Sequence[Target],
        ids: Tensor,
        batch_size: int,
        ranks: Ranks = ALONE,
        offload: bool = False,
    ) -> None:
        self.model = model
        self.targets = targets
        self.ids = ids.to(head_device(model))
        self.ranks = ranks
        self.offload = offload and self.ids.is_cuda
        self.batch_size = batch_size
        self.blocks = find_blocks(model)

        self._locator = Locator(targets)
        with self.taps():
            run_checked(model, self.ids[:1])
        trial, log = trial_sequence(model), CallLog()
        self.hidden(trial, self.taps(on_input=log))
        self.calls = log.summary()
        self.can_skip_blocks = self._skipping_is_exact(trial)

    def batches(self, numbers: Tensor | None = None) -> tuple[Tensor, ...]:
        """Split this process's share of the numbered sequences, which may be none, into batches."""
        own = self.ranks.share(torch.arange(len(self.ids)) if numbers is None else numbers)
        return own.split(self.batch_size) if len(own) else ()

    def changed(self, ranks: Ranks | None = None, batch_size: int | None = None) -> "Runner":
        """Copy the runner, with other `ranks` or another `batch_size`."""
        runner = copy.copy(self)
        runner.ranks, runner.batch_size = ranks or self.ranks, batch_size or self.batch_size
        return runner

    def recorded(self, numbers: Tensor, taps: Taps) -> Tensor:
        """Run the numbered sequences up to the head's input, ready for `taps.backward`."""

        def contexts() -> tuple[AbstractContextManager[None], Taps]:
            return nullcontext(), taps

        def recomputed(block: nn.Module) -> Callable[..., object]:
            return partial(
                checkpoint, block.forward, use_reentrant=False, context_fn=contexts, preserve_rng_state=False
            )

        with torch.enable_grad(), ExitStack() as stack:
            if self.offload:
                stack.enter_context(torch.autograd.graph.save_on_cpu())
            if self.offload and self.can_skip_blocks:  # then they share no other state, which a second run could spoil
                stack.enter_context(_replacing_forward(self.blocks, recomputed))
            return self.hidden(self.ids[numbers], taps)

    def targets_by_block(self) -> list[list[Target]]:
        """Group the targets by block, up to the last block that has any."""
        blocks = range(self.targets[-1].block + 1)
        return [[target for target in self.targets if target.block == block] for block in blocks]

    def taps(self, precision: Precision = Precision(), on_input: InputObserver | None = None) -> Taps:
        return Taps(self._locator, precision, on_input)

    def hidden(self, ids: Tensor, taps: Taps | None = None) -> Tensor:
        """Run the model up to the input of its head."""
        with taps or self.taps():
            hidden = run_to_head(self.model, ids.to(self.model.device), stop_there=True).hidden
        return hidden.to(self.ids.device)

    def block_output(self, ids: Tensor, block: int, taps: Taps | None = None) -> object:
        """Run the model to the end of `block`. The result is None if an observer stops the pass before that."""
        output = None

        def stop(module: nn.Module, args: object, result: object) -> None:
            nonlocal output
            output = result
            raise StopPass

        try:
            with self.blocks[block].register_forward_hook(stop), taps or self.taps():
                self.model(input_ids=ids.to(self.model.device), use_cache=False)
        except StopPass:
            return output
        raise LadderError(f"{type(self.model).__name__} does not call its blocks as modules.")

    def skipping(self, count: int, output: object) -> AbstractContextManager[None]:
        """Have the first `count` blocks return `output`, the recorded result of the last of them."""
        return _replacing_forward(self.blocks[:count], lambda block: lambda *args, **kwargs: output)

    def _skipping_is_exact(self, trial: Tensor) -> bool:
        expected = self.hidden(trial)
        try:
            for count in {1, len(self.blocks) // 2, len(self.blocks) - 1} - {0}:
                with self.skipping(count, self.block_output(trial, count - 1)):
                    # Twice, in case a block changes the recorded output in place.
                    if not all(torch.equal(self.hidden(trial), expected) for _ in range(2)):
                        return False
        except (LookupError, TypeError, AttributeError, ValueError, RuntimeError):  # blocks that share other state
            return False
        return True


@contextmanager
def _replacing_forward(
    blocks: Iterable[nn.Module], new_forward: Callable[[nn.Module], Callable[..., object]]
) -> Iterator[None]:
    with ExitStack() as stack:
        for block in blocks:
            if "forward" in vars(block):
                stack.callback(setattr, block, "forward", block.forward)
            else:
                stack.callback(vars(block).pop, "forward", None)
            vars(block)["forward"] = new_forward(block)
        yield


class Cursor:
    """A place between two blocks, with the activations of every batch there."""

    def __init__(self, runner: Runner, precision: Precision = Precision(), numbers: Tensor | None = None) -> None:
        self.runner = runner
        self.block = 0
        self.sequence_count = len(runner.ids if numbers is None else numbers)
        self._precision = precision
        self._batches = runner.batches(numbers)
        self._outputs: list[object] = [None] * len(self._batches)

    def run_block(
        self, on_input: InputObserver | None = None, watched: Collection[Target] = (), advance: bool = False
    ) -> None:
        """Show `on_input` what the `watched` targets of the next block read. With `advance`, move past it."""
        last = None if advance else max(watched, key=self.runner.calls.last.__getitem__)

        def observe(target: Target, part: Part, inputs: Tensor) -> None:
            if on_input and target in watched:
                on_input(target, part, inputs)
            if target is last and target.experts is None:
                raise StopPass

        taps = self.runner.taps(self._precision, observe)
        for index, batch in enumerate(self._batches):
            with self._resumed(index):
                output = self.runner.block_output(self.runner.ids[batch], self.block, taps)
            if advance:
                self._outputs[index] = output
        if advance:
            self.block += 1

    def hidden(self, on_input: InputObserver | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """Run the rest of the model, and give each batch's numbers and the input of the head."""
        for index, batch in enumerate(self._batches):
            with self._resumed(index):
                hidden = self.runner.hidden(self.runner.ids[batch], self.runner.taps(self._precision, on_input))
            yield batch, hidden

    def _resumed(self, index: int) -> AbstractContextManager[None]:
        return self.runner.skipping(self.block if self.runner.can_skip_blocks else 0, self._outputs[index])
