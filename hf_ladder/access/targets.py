"""Finding a model's blocks and the matrices to prune, without a table of architectures."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ..errors import LadderError

Patterns = str | Sequence[str] | None


@dataclass(frozen=True, eq=False)
class Target:
    """One matrix to prune. The algorithms see it as (outputs, inputs), however the model stores it."""

    name: str
    parameter: nn.Parameter
    transposed: bool
    block: int
    #: The checkpoint's dtype; the parameter may be held in a wider one during a run.
    dtype: torch.dtype

    @property
    def matrix(self) -> Tensor:
        """A view of the parameter."""
        return self.orient(self.parameter.data)

    @property
    def size(self) -> int:
        return self.parameter.numel()

    def orient(self, tensor: Tensor) -> Tensor:
        """Turn the parameter's layout into (outputs, inputs), or back."""
        return tensor.T if self.transposed else tensor

    def read(self) -> Tensor:
        """The weights in float32. This may be the parameter itself: do not change it."""
        return self.matrix.float().contiguous()

    def write(self, weight: Tensor) -> None:
        # Rounding now means that every later decision is made on the weights that will be saved.
        self.matrix.copy_(weight.to(self.dtype))

    def add(self, change: Tensor, generator: torch.Generator) -> None:
        """Add a float32 change that may be finer than the parameter's dtype. Call `settle` after the last."""
        if self.parameter.dtype == torch.float32:
            self.matrix.add_(change)
        else:
            self.matrix.copy_(_round_at_random(self.matrix + change, self.dtype, generator))

    def settle(self, generator: torch.Generator) -> None:
        """Round a parameter that is held wider than the checkpoint's dtype."""
        if self.parameter.dtype != self.dtype:
            self.matrix.copy_(_round_at_random(self.matrix, self.dtype, generator))


def _round_at_random(weight: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Right on average, where rounding to the nearest would drop every small change. Zeros stay zero."""
    spacing = weight.abs().log2_().floor_().exp2_().mul_(torch.finfo(dtype).eps)
    noise = torch.rand(weight.shape, generator=generator, device=weight.device).sub_(0.5)
    return weight.addcmul(noise, spacing).to(dtype)


def find_blocks(model: PreTrainedModel) -> list[nn.Module]:
    stacks = [module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList)]
    if not any(stacks):
        raise LadderError(f"{type(model).__name__} has no stack of decoder blocks to prune.")
    blocks = max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters()))
    inside = set(blocks.modules())
    for stack in stacks:
        if len(stack) == len(blocks) and any(isinstance(m, nn.Linear) and m not in inside for m in stack.modules()):
            raise LadderError(f"{type(model).__name__} spreads each block over several lists, which is not supported.")
    return list(blocks)


def find_targets(model: PreTrainedModel, include: Patterns = None, exclude: Patterns = None) -> list[Target]:
    """The selected matrices of the decoder blocks, in the model's order."""
    names = {module: name for name, module in model.named_modules()}
    found: dict[str, Target] = {}
    for index, block in enumerate(find_blocks(model)):
        for module in block.modules():
            name = names[module]
            if name.endswith(".experts"):
                raise LadderError(f"{name} is a mixture of experts, which hf_ladder cannot prune yet.")
            if isinstance(module, nn.Linear | Conv1D):
                weight = module.weight
                if not isinstance(weight, nn.Parameter):
                    raise LadderError(f"{name} has a parametrization or pruning hook: remove it first.")
                found[name] = Target(f"{name}.weight", weight, isinstance(module, Conv1D), index, weight.dtype)
    included = set(found) if include is None else _matching(include, list(found), "target_modules")
    excluded = set() if exclude is None else _matching(exclude, list(found), "exclude_modules")
    targets = [target for name, target in found.items() if name in included - excluded]
    if not targets:
        raise LadderError("No matrix is left to prune: check target_modules and exclude_modules.")
    return targets


def _matching(patterns: str | Sequence[str], names: list[str], option: str) -> set[str]:
    """As in PEFT: a string is a regular expression for the whole name, a list holds name endings."""
    if isinstance(patterns, str):
        expressions = {patterns: ".*" if patterns == "all-linear" else patterns}
    else:
        expressions = {ending: rf"(.*\.)?{re.escape(ending)}" for ending in patterns}
    matched: set[str] = set()
    for pattern, expression in expressions.items():
        hits = {name for name in names if re.fullmatch(expression, name)}
        if not hits:
            endings = sorted({name.rpartition(".")[2] for name in names})
            raise LadderError(
                f"{option}: {pattern!r} matches no matrix in the decoder blocks. Give a list of name endings "
                f"from {endings}, or one regular expression for whole names such as {names[0]!r}."
            )
        matched |= hits
    return matched
