"""The second moments that backends work from: H of a matrix's inputs, G of the gradients at its outputs."""

import math
import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

from hf_ladder.calibration.runner import Cursor
from hf_ladder.models.targets import Part, Target
from hf_ladder.utils.linalg import Gram, block_size, nonzero_quantile, require_finite

#: G is kept as diagonal blocks of at most this size, so it grows with the outputs and not their square.
FISHER_BLOCK = 512
#: A token's gradient counts as at most this many times as long as a long one: that at this quantile of its batch.
#: At a token that is on the verge of becoming an attention sink, it could otherwise outweigh all the rest of G.
_GRADIENT_CAP, _LONG_QUANTILE = 10, 0.9
#: H is split into blocks of the model's hidden size, within these limits. An H below the first is quick to factorise
#: whole, and the second is well within what cuSOLVER accepts.
BLOCK_LIMITS = 2048, 8192


def largest_input_block(targets: Sequence[Target]) -> int:
    """Choose a size that splits only the MLPs' larger inputs, which are the least correlated."""
    hidden_size = statistics.mode(target.matrix.shape[-1] for target in targets)
    return min(max(hidden_size, BLOCK_LIMITS[0]), BLOCK_LIMITS[1])


def input_moments(
    cursor: Cursor, targets: Sequence[Target], diagonal: bool, advance: bool = False, largest_block: int | None = None
) -> dict[Target, Tensor]:
    """Measure H = (2 / sequences)·XᵀX, or its diagonal, for targets in the cursor's next block.

    The keys are the targets' `input_owner`s: matrices that read the same input share one H. With `largest_block`, a
    larger H is given as its `square_blocks`.
    """
    runner = cursor.runner
    owners = dict.fromkeys(runner.calls.input_owner[target] for target in targets)
    # With the outputs' axis taken out, a matrix's shape is that of H's diagonal.
    shapes = {owner: owner.matrix.select(-2, 0).shape for owner in owners}
    squares = {owner: torch.zeros(shape, device=owner.device) for owner, shape in shapes.items() if diagonal}
    grams = {owner: Gram(shape, owner.device, largest_block) for owner, shape in shapes.items() if not diagonal}

    def accumulate(target: Target, part: Part, inputs: Tensor) -> None:
        if diagonal:
            squares[target][part] += inputs.flatten(0, -2).float().square().sum(0)
        else:
            grams[target].add(inputs.flatten(0, -2), part)

    repeated = owners.keys() & runner.calls.repeated

    def accumulate_repeated(target: Target, part: Part, inputs: Tensor) -> None:
        if target in repeated:
            accumulate(target, part, inputs)

    if repeated:  # later blocks feed these too, so the rest of the model has to run
        for _ in cursor.hidden(accumulate_repeated):
            pass
    if (once := owners.keys() - repeated) or advance:
        cursor.run_block(accumulate, once, advance)
    moments = squares or {owner: grams.pop(owner).total() for owner in owners}
    for owner, moment in moments.items():
        require_finite(runner.ranks.sum(moment).mul_(2 / cursor.sequence_count), f"The inputs of {owner.name}")
    return moments


def output_blocks(outputs: int) -> tuple[int, int]:
    """Choose how many diagonal blocks of G are kept, and their size."""
    return math.ceil(outputs / FISHER_BLOCK), block_size(outputs, FISHER_BLOCK)


def output_moments(gradient: Tensor) -> Tensor:
    """Sum the diagonal blocks of f·fᵀ over the tokens' gradients f, padded with zeros to one size."""
    count, size = output_blocks(gradient.shape[1])
    padded = torch.nn.functional.pad(gradient, (0, count * size - gradient.shape[1]))
    if len(gradient):  # an expert may get no tokens
        lengths = gradient.norm(dim=1, keepdim=True).float()
        cap = _GRADIENT_CAP * nonzero_quantile(lengths, _LONG_QUANTILE)
        padded *= torch.where(lengths > cap, cap / lengths, 1).to(padded.dtype)
    blocks = padded.view(len(gradient), count, size).transpose(0, 1)
    return (blocks.mT @ blocks).float()
