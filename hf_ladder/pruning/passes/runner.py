"""Running a model on the calibration rows: whole, or block by block."""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from hf_ladder.errors import LadderError
from hf_ladder.models.architecture import find_blocks
from hf_ladder.models.forward import StopPass, run_to_head
from hf_ladder.models.placement import head_device
from hf_ladder.models.targets import Part, Target
from hf_ladder.pruning.passes.taps import InputObserver, Locator, Precision, Taps
from hf_ladder.pruning.passes.tracing import CallLog, run_checked, trial_row
from hf_ladder.utils.distributed import ALONE, Ranks
from hf_ladder.utils.progress import Meter


class Runner:
    """Always calls the model's own `forward`, so that each block gets the arguments that are meant for it.

    Rows are addressed by number, and every statistic is a sum over `batches` and then over `ranks`. With
    `offload`, a backward pass runs each block again, and the blocks' inputs wait for it on the CPU.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        targets: Sequence[Target],
        rows: Tensor,
        batch_size: int,
        ranks: Ranks = ALONE,
        offload: bool = False,
        meter: Meter | None = None,
    ) -> None:
        self.model = model
        self.targets = targets
        self.rows = rows.to(head_device(model))
        self.ranks = ranks
        self.offload = offload and self.rows.is_cuda
        self.meter = meter or Meter()
        self.batch_size = batch_size
        self.blocks = find_blocks(model)

        self._locator = Locator(targets)
        with self.taps():
            run_checked(model, self.rows[:1])
        trial, log = trial_row(model), CallLog()
        self.hidden(trial, self.taps(on_input=log))
        self.calls = log.summary()
        self.can_skip_blocks = self._skipping_is_exact(trial)

    def batches(self, numbers: Tensor | None = None) -> tuple[Tensor, ...]:
        """This process's share of the numbered rows, which may be none."""
        own = self.ranks.share(torch.arange(len(self.rows)) if numbers is None else numbers)
        return own.split(self.batch_size) if len(own) else ()

    def count(self, work: str, batch: Tensor) -> None:
        """Tell the meter that this process, and so about each of the others, has done `work` on a batch of rows."""
        self.meter.count(work, len(batch) * self.rows.shape[1] * self.ranks.count)

    def changed(self, ranks: Ranks | None = None, batch_size: int | None = None) -> "Runner":
        """The same, but for what is given."""
        runner = copy.copy(self)
        runner.ranks, runner.batch_size = ranks or self.ranks, batch_size or self.batch_size
        return runner

    def recorded(self, numbers: Tensor, taps: Taps) -> Tensor:
        """The head's input for the numbered rows, ready for `taps.backward`."""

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
            return self.hidden(self.rows[numbers], taps)

    def targets_in(self, block: int) -> list[Target]:
        return [target for target in self.targets if target.block == block]

    def taps(self, precision: Precision = Precision(), on_input: InputObserver | None = None) -> Taps:
        return Taps(self._locator, precision, on_input)

    def hidden(self, ids: Tensor, taps: Taps | None = None) -> Tensor:
        """What the output head is given."""
        with taps or self.taps():
            hidden = run_to_head(self.model, ids.to(self.model.device), stop_there=True).hidden
        return hidden.to(self.rows.device)

    def block_output(self, ids: Tensor, block: int, taps: Taps | None = None) -> object:
        """None if an observer of the `taps` stops the pass before the block ends."""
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
        self.row_count = len(runner.rows if numbers is None else numbers)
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
                output = self.runner.block_output(self.runner.rows[batch], self.block, taps)
            if advance:
                self._outputs[index] = output
        if advance:
            self.block += 1

    def hidden(self, on_input: InputObserver | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """Run the rest of the model: each batch's row numbers and the input of the head."""
        for index, batch in enumerate(self._batches):
            with self._resumed(index):
                hidden = self.runner.hidden(self.runner.rows[batch], self.runner.taps(self._precision, on_input))
            yield batch, hidden

    def _resumed(self, index: int) -> AbstractContextManager[None]:
        return self.runner.skipping(self.block if self.runner.can_skip_blocks else 0, self._outputs[index])
