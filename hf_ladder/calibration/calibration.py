"""What every later stage measures with: the sequences, a runner for them, and the dense model's predictions."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_ladder.calibration.runner import Cursor, Runner
from hf_ladder.calibration.taps import Precision
from hf_ladder.calibration.text import RunText, scored_numbers, validation_numbers
from hf_ladder.calibration.tracing import not_finite
from hf_ladder.calibration.working_mode import is_large_for_a_cpu, working_mode
from hf_ladder.config import LadderPruningConfig
from hf_ladder.losses.cheap_heads import (
    BFLOAT16_TOLERANCE,
    VocabularySampler,
    head_survives_bfloat16,
    in_bfloat16,
    sample_size,
    trial_sequences,
)
from hf_ladder.losses.comparison import Predictions
from hf_ladder.losses.heads import LinearHead, find_head, pinned
from hf_ladder.losses.held_out import HeldOut
from hf_ladder.losses.objective import Objective
from hf_ladder.models.targets import Target
from hf_ladder.utils.distributed import ALONE, Ranks
from hf_ladder.utils.linalg import has_fast_bfloat16, is_finite, require_finite
from hf_ladder.utils.seeds import keyed_generator
from hf_ladder.utils.tensor_store import Resumable, Workspace

logger = logging.getLogger(__name__)

#: Tokens in a forward pass. More are quicker, but their activations are kept for the backward pass.
_BATCH_TOKENS = 1024
#: Offloading keeps the activations of only one block, but fetches every matrix's state for each batch.
_OFFLOADING_BATCH_TOKENS = 8192
#: A CPU keeps activations in float32, which for a large model would rival the model itself.
_LARGE_MODEL_BATCH_TOKENS = 256


def batch_size(config: LadderPruningConfig, targets: Sequence[Target], length: int, offloads: bool) -> int:
    """Choose how many sequences of `length` tokens go into a pass, unless the user has."""
    if targets[0].device.type != "cpu":
        tokens = _OFFLOADING_BATCH_TOKENS if offloads else _BATCH_TOKENS
    else:
        tokens = _LARGE_MODEL_BATCH_TOKENS if is_large_for_a_cpu(targets) else _BATCH_TOKENS
    return config.batch_size or max(1, tokens // length)


class Calibration(Resumable):
    """Runs the dense model on a run's text, once, and then scores the changing model against that.

    The sequences go by number: first the calibration set, and then those that the model added. Both models must be
    in their `working_mode`. With no `dense` model, the model as it stands is the one to stay close to.
    """

    saved = ("round",)

    def __init__(
        self,
        model: PreTrainedModel,
        targets: Sequence[Target],
        dense: tuple[PreTrainedModel, Sequence[Target]] | None,
        text: RunText,
        config: LadderPruningConfig,
        workspace: Workspace,
        ranks: Ranks = ALONE,
    ) -> None:
        self.model, self.targets = model, targets
        self.text, self.config, self.workspace, self.ranks = text, config, workspace, ranks
        #: Of the calibration set alone.
        self.count, self.length = text.calibration.ids.shape
        #: Sweeps or rounds of the search so far. With the seed, it keys which sequences and labels are drawn.
        self.round = 0

        size = batch_size(config, self.targets, self.length, workspace.offloads)
        self.runner = runner = Runner(model, targets, text.fitted, size, ranks, workspace.offloads)
        if not runner.can_skip_blocks:
            logger.warning("This model's blocks cannot be skipped, so block-by-block passes will be slower.")
        dense_runner = Runner(*dense, text.fitted, size, ranks) if dense else runner

        #: For passes whose results are estimates anyway. The processes must agree, so the first decides.
        self.precision = ranks.gather(_try_bfloat16(runner))[0] if config.allows_approximation else Precision()
        own = _predictions(runner, self.precision)
        #: The dense model's predictions on all the sequences.
        self.dense = _predictions(dense_runner, self.precision) if dense else own
        if config.allows_approximation and ranks.gather(head_survives_bfloat16(own, runner.ids))[0]:
            own = _with_bfloat16_head(own)
            self.dense = _with_bfloat16_head(self.dense) if dense else own

        # The held-out KL is reported, so it takes bfloat16 products only where the checkpoint itself is bfloat16.
        is_bfloat16 = all(target.dtype == torch.bfloat16 for target in self.targets)
        self._scoring = self.precision if is_bfloat16 else Precision()
        self._held_out = HeldOut(
            text.held_out,
            lambda ids: dense_runner.hidden(ids, dense_runner.taps(self._scoring)),
            size * self.length,
            ranks,
            runner.ids.device,
        )

        self._log_loss = Objective(own.head, runner.ids)
        divergence = replace(self._log_loss, dense=self.dense)
        #: The criterion, unless that is a callable.
        self.objective = divergence if config.criterion == "kl" else self._log_loss
        #: These give the KL to the dense model, and the criterion, on samples of the vocabulary, for estimates.
        self.divergence_sampler = self._sampler(divergence)
        self.criterion_sampler = self.divergence_sampler if config.criterion == "kl" else self._sampler(self._log_loss)

        #: The numbers of the sequences that repairs are validated on, and never trained on.
        self.validation = validation_numbers(self.count, self.length, config.seed)
        self._scored = scored_numbers(self.count, self.length, config)
        batches = runner.batches(self._scored)
        self.initial_loss = self._log_loss.mean(((batch, own.hidden[batch]) for batch in batches), ranks)

    @property
    def product_dtype(self) -> torch.dtype:
        """The dtype for products that may be approximate."""
        return self.precision.backward or torch.float32

    def shuffled(self) -> Tensor:
        """List the numbers of all the sequences, in the order in which measurements take them."""
        return torch.randperm(len(self.runner.ids), generator=keyed_generator(self.config.seed, "slices"))

    def count_for(self, tokens: float, share: float = 0) -> int:
        """Count the sequences that hold `tokens`, or take a `share` of them all if that is more."""
        total = len(self.runner.ids)
        return min(total, math.ceil(max(share * total, tokens / self.length)))

    def slice(self, tokens: int, share: float) -> Tensor:
        """Pick this round's sequences. One round after another, they cycle through all."""
        size = self.count_for(tokens, share)
        return self.shuffled().roll(-size * self.round)[:size]

    def loss(self, cursor: Cursor | None = None) -> float:
        """Measure the calibration loss. A `cursor` over the scored sequences saves running the blocks before it."""
        cursor = cursor or Cursor(self.runner, self.precision, self._scored)
        loss = self._log_loss.mean(cursor.hidden(), self.ranks)
        require_finite(torch.tensor(loss), "The pruned model's predictions")
        return loss

    def held_out_kl(self) -> dict[str, float]:
        """Measure the KL from the dense model on each kind of held-out text."""

        def predict(ids: Tensor) -> Predictions:
            return Predictions(self._log_loss.head, self.runner.hidden(ids, self.runner.taps(self._scoring)))

        found = self._held_out.measure(predict, self.dense.head)
        require_finite(torch.tensor([0.0, *found.values()]), "The pruned model's predictions")
        return found

    @contextmanager
    def with_current_head(self) -> Iterator[None]:
        """Score with the weights that the model's head has now, for as long as it holds them."""
        before = self._log_loss, self.divergence_sampler, self.criterion_sampler
        head, earlier = find_head(self.model), self._log_loss.head
        if isinstance(earlier, LinearHead) and isinstance(head, LinearHead) and earlier.centre is not None:
            head = head.in_bfloat16(earlier.centre)
        self._log_loss = replace(self._log_loss, head=head)
        self.divergence_sampler = self.divergence_sampler.with_head(head)
        self.criterion_sampler = self.criterion_sampler.with_head(head)
        try:
            yield
        finally:
            self._log_loss, self.divergence_sampler, self.criterion_sampler = before

    def _sampler(self, objective: Objective) -> VocabularySampler:
        head_weights = self.model.get_output_embeddings().weight.numel()
        size = sample_size(head_weights, sum(target.size for target in self.targets))
        size = size if self.config.allows_approximation else None
        return VocabularySampler(objective, self.dense, size, self.config.seed, self.ranks)


@contextmanager
def calibrate(
    model: PreTrainedModel,
    targets: Sequence[Target],
    dense: tuple[PreTrainedModel, Sequence[Target]] | None,
    text: RunText,
    config: LadderPruningConfig,
    workspace: Workspace,
    ranks: Ranks,
) -> Iterator[Calibration]:
    """Make a `Calibration`, and keep the dense model in its working mode only for as long as that needs it."""
    with ExitStack() as dense_mode:
        if dense:
            dense_mode.enter_context(working_mode(*dense))
        calibration = Calibration(model, targets, dense, text, config, workspace, ranks)
        # From here on, only the dense model's head runs. A plain one needs no working copy of the rest.
        if isinstance(calibration.dense.head, LinearHead):
            dense_mode.close()
        yield calibration


def _predictions(runner: Runner, precision: Precision) -> Predictions:
    sample = runner.hidden(runner.ids[:1, :2])
    hidden = sample.new_zeros(*runner.ids.shape, sample.shape[-1])
    for batch in runner.batches():
        hidden[batch] = runner.hidden(runner.ids[batch], runner.taps(precision))
        if not is_finite(hidden[batch]):
            raise not_finite(runner.model, runner.ids[batch])
    return Predictions(pinned(find_head(runner.model)), runner.ranks.sum(hidden))


def _with_bfloat16_head(predicted: Predictions) -> Predictions:
    return replace(predicted, head=in_bfloat16(predicted.head, predicted.hidden))


def _try_bfloat16(runner: Runner) -> Precision:
    """Try bfloat16 products on a few tokens. Some models do not survive them in the forward pass."""
    if not has_fast_bfloat16(runner.ids.device):
        return Precision()
    everywhere, going_back = Precision(torch.bfloat16, torch.bfloat16), Precision(backward=torch.bfloat16)
    batch = trial_sequences(runner.ids)
    ids = runner.ids[batch]
    exact = Predictions(find_head(runner.model), runner.hidden(ids))
    if exact.hidden.dtype != torch.float32:
        return going_back
    divergence = Objective(exact.head, ids, exact).mean([(batch, runner.hidden(ids, runner.taps(everywhere)))])
    logger.debug("KL from bfloat16 products in the blocks: %.2g.", divergence)
    return everywhere if divergence < BFLOAT16_TOLERANCE else going_back
