"""One short pass that shows how a model uses its matrices."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_ladder.calibration.taps import Locator, Precision, Taps
from hf_ladder.calibration.working_mode import working_mode
from hf_ladder.config import LadderPruningConfig
from hf_ladder.errors import LadderError
from hf_ladder.models.architecture import context_length
from hf_ladder.models.checks import check_targets
from hf_ladder.models.forward import run_to_head
from hf_ladder.models.targets import Part, Target, find_targets

logger = logging.getLogger(__name__)

_TRIAL_TOKENS = 16


@dataclass(frozen=True)
class Calls:
    """When each target runs in a forward pass, counted in products."""

    first: dict[Target, int]
    last: dict[Target, int]
    #: The first target that reads the same input.
    input_owner: dict[Target, Target]
    #: Targets that run more than once, as those that blocks share do.
    repeated: set[Target]


class CallLog:
    def __init__(self) -> None:
        self._calls: list[tuple[Target, Part, Tensor]] = []

    def __call__(self, target: Target, part: Part, inputs: Tensor) -> None:
        self._calls.append((target, part, inputs))

    def summary(self) -> Calls:
        """Sum the log up, and empty it: its tensors lead back to it through autograd, where no collector can follow."""
        counts = Counter((target, part) for target, part, _ in self._calls)
        repeated = {target for (target, _), count in counts.items() if count > 1}
        first: dict[Target, int] = {}
        readers: dict[tuple[int, int], Target] = {}
        owners = {}
        for place, (target, _, inputs) in enumerate(self._calls):
            first.setdefault(target, place)
            is_simple = target.experts is None and target not in repeated
            owners[target] = readers.setdefault((target.block, id(inputs)), target) if is_simple else target
        last = {target: place for place, (target, _, _) in enumerate(self._calls)}
        self._calls.clear()
        return Calls(first, last, owners, repeated)


class _UsageTaps(Taps):
    """Also notes which parameters any operation is given."""

    def __init__(self, targets: Sequence[Target], log: CallLog) -> None:
        super().__init__(Locator(targets), Precision(), log)
        self.touched: set[int] = set()

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, Tensor | tuple) and not isinstance(result, torch.Size):
            self.touched.update(map(id, (*args, *(kwargs or {}).values())))
        return result


def usable_targets(model: PreTrainedModel, config: LadderPruningConfig) -> list[Target]:
    """Find the targets that the settings select and that can be calibrated, or say why the model cannot be pruned."""
    targets = find_targets(model, config.target_modules, config.exclude_modules)
    check_targets(model, targets)
    with working_mode(model, targets):
        targets = _reached_targets(model, targets)
        _require_causal(model)
    return targets


def _reached_targets(model: PreTrainedModel, targets: Sequence[Target]) -> list[Target]:
    """Find the targets that the predictions depend on. Others, such as cross-attention, have no statistics to go by."""
    log, reached = CallLog(), set()
    taps = _UsageTaps(targets, log)
    with torch.enable_grad(), taps:
        logits = run_checked(model, trial_sequence(model))
    if logits.requires_grad:
        taps.backward(logits, torch.ones_like(logits), lambda target, *_: reached.add(target))
    seen = log.summary().first
    if opaque := [target.name for target in targets if target not in seen and id(target.parameter) in taps.touched]:
        raise LadderError(
            f"{len(opaque)} matrices, such as {opaque[0]}, are not used in a plain matrix product, so they cannot be "
            "calibrated. Leave them out with exclude_modules."
        )
    if not reached:
        raise LadderError(f"No gradient of the predictions on text reaches the matrices, such as {targets[0].name}.")
    if idle := [target.name for target in targets if target not in reached]:
        logger.warning("%d matrices, such as %s, do not shape predictions on text, and stay dense.", len(idle), idle[0])
    return [target for target in targets if target in reached]


def _require_causal(model: PreTrainedModel) -> None:
    """Refuse a model in which a sequence's last token changes anything before it."""
    trial = trial_sequence(model)
    altered = trial.clone()
    altered[:, -1] = torch.where(trial[:, -1] == 0, 1, 0)
    before, after = (run_to_head(model, ids, stop_there=True).hidden[:, :-1] for ids in (trial, altered))
    # Experts multiply batches of other sizes, which round differently.
    tolerance = max(1e-4, 2 * torch.finfo(before.dtype).eps)
    if (before.float() - after.float()).norm() > tolerance * before.float().norm():
        raise LadderError(f"This {type(model).__name__} sees later tokens: it is not a causal model.")


def trial_sequence(model: PreTrainedModel) -> Tensor:
    length = min(_TRIAL_TOKENS, context_length(model.config) or _TRIAL_TOKENS)
    return torch.arange(3, 3 + length, device=model.device)[None] % model.get_input_embeddings().weight.shape[0]


def run_checked(model: PreTrainedModel, ids: Tensor) -> Tensor:
    """Run the model for its logits, or raise an error that says where it fails."""
    try:
        logits = model(input_ids=ids, use_cache=False)[0]
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, IndexError, ValueError, TypeError) as error:
        raise LadderError(
            f"{type(model).__name__} does not run on a sequence of {ids.shape[1]} tokens: {error}"
        ) from error
    if logits.isnan().any() or logits.isposinf().any():
        raise not_finite(model, ids)
    return logits


def not_finite(model: PreTrainedModel, ids: Tensor) -> LadderError:
    """Make the error for a model whose results on `ids` are not finite. It names the first module at fault."""
    names = {module: name for name, module in model.named_modules()}
    affected = []

    def check(module: nn.Module, args: object, output: object) -> None:
        tensor = output[0] if isinstance(output, tuple) and output else output
        if module in names and isinstance(tensor, Tensor) and not tensor.isfinite().all():
            affected.append(names[module])

    with torch.no_grad(), nn.modules.module.register_module_forward_hook(check):
        model(input_ids=ids, use_cache=False)
    return LadderError(f"The output of {affected[0] if affected else 'the model'} holds NaN or infinite values.")
