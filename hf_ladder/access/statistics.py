"""The second moments that backends work from: H of a matrix's inputs, G of the gradients at its outputs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..errors import LadderError
from ..linalg import Gram
from .runner import Cursor
from .targets import Target

#: G is kept as diagonal blocks of at most this width, so it grows with the outputs and not their square.
FISHER_BLOCK = 512


def input_moments(
    cursor: Cursor, targets: Sequence[Target], diagonal: bool, advance: bool = False
) -> dict[Target, Tensor]:
    """H = (2 / sequences)·XᵀX, or its diagonal, for targets in the cursor's next block.

    The keys are the targets' `input_owner`s: matrices that read the same input share one H.
    """
    runner = cursor.runner
    widths = {runner.input_owner[target]: target.matrix.shape[1] for target in targets}
    device = runner.rows.device
    squares = {owner: torch.zeros(width, device=device) for owner, width in widths.items() if diagonal}
    grams = {owner: Gram(width, device) for owner, width in widths.items() if not diagonal}

    def accumulate(target: Target, inputs: Tensor) -> None:
        if diagonal:
            squares[target] += inputs.flatten(0, -2).float().square().sum(0)
        else:
            grams[target].add(inputs.flatten(0, -2))

    cursor.run_block(accumulate, widths, advance)
    moments = squares or {owner: grams.pop(owner).total() for owner in widths}
    for owner, moment in moments.items():
        require_finite(moment.mul_(2 / len(runner.rows)), f"The inputs of {owner.name}")
    return moments


def output_moments(gradient: Tensor) -> Tensor:
    """The diagonal blocks of Σ f·fᵀ over the rows f of `gradient`, padded with zeros to one width."""
    outputs = gradient.shape[1]
    count = -(-outputs // FISHER_BLOCK)
    gradient = gradient.float() if gradient.dtype == torch.float16 else gradient  # the squares would overflow
    blocks = torch.nn.functional.pad(gradient, (0, -outputs % count)).view(len(gradient), count, -1).transpose(0, 1)
    return (blocks.mT @ blocks).float()


def require_finite(tensor: Tensor, what: str) -> None:
    if not torch.stack(tensor.aminmax()).isfinite().all():
        raise LadderError(f"{what} are not finite. If the model is float16, load it in bfloat16 or float32.")
