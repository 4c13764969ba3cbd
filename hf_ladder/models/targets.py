"""The matrices to prune, and the user's choice among them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_ladder.errors import LadderError
from hf_ladder.models.architecture import find_blocks, find_matrices, find_token_tables
from hf_ladder.models.placement import execution_devices
from hf_ladder.utils.rounding import round_at_random, saturate

Patterns = str | Sequence[str] | None
#: Indexes one matrix of a target, or of anything shaped like it: an expert's number, or `...` if there is only one.
Part = int | EllipsisType

#: A solve's passes over the weights take about as long as its products would with this many more columns.
_PASSES_AS_COLUMNS = 1500


@dataclass(frozen=True, eq=False)
class Target:
    """One parameter to prune. The algorithms see (outputs, inputs), or (experts, outputs, inputs)."""

    name: str
    parameter: nn.Parameter
    transposed: bool
    block: int
    #: The checkpoint's dtype; the parameter may be held in a larger one during a run.
    dtype: torch.dtype
    #: Where it is multiplied; an offloaded parameter is held elsewhere.
    device: torch.device
    experts: int | None = None

    @property
    def matrix(self) -> Tensor:
        """A view of the parameter."""
        return self.orient(self.parameter.data)

    @property
    def size(self) -> int:
        return self.parameter.numel()

    @property
    def stack_shape(self) -> tuple[int, int, int]:
        """(experts, outputs, inputs), with a plain matrix as a stack of one."""
        return self.experts or 1, self.matrix.shape[-2], self.matrix.shape[-1]

    @property
    def parts(self) -> Sequence[Part]:
        return (...,) if self.experts is None else range(self.experts)

    @property
    def solve_cost(self) -> float:
        """In proportion to the time that pruning or rounding it takes, for sharing that work among processes."""
        return self.size * (self.matrix.shape[-1] + _PASSES_AS_COLUMNS)

    def orient(self, tensor: Tensor) -> Tensor:
        """View a tensor that is shaped like the parameter as the algorithms see it."""
        tensor = tensor if self.experts is None else tensor.view(self.experts, -1, tensor.shape[-1])
        return tensor.mT if self.transposed else tensor

    def stored(self, tensor: Tensor) -> Tensor:
        """Give a tensor the parameter's shape again: the reverse of `orient`."""
        return (tensor.mT if self.transposed else tensor).reshape(self.parameter.shape)

    def read(self) -> Tensor:
        """The weights in float32. This may be the parameter itself: do not change it."""
        return self.matrix.to(self.device).float().contiguous()

    def write(self, weight: Tensor) -> None:
        # Rounding now means that every later decision is made on the weights that will be saved.
        self.matrix.copy_(saturate(weight, self.dtype))

    def add(self, change: Tensor, generator: torch.Generator, part: Part = ...) -> None:
        """Add a change that may be finer than the parameter's dtype. Call `settle` after the last."""
        matrix = self.matrix[part]
        if self.parameter.dtype == torch.float32:
            matrix.add_(change.to(matrix.device))
        else:
            matrix.copy_(round_at_random(matrix.to(self.device).float().add_(change), self.dtype, generator))

    def settle(self, generator: torch.Generator) -> None:
        """Round a parameter that is held in a larger dtype than the checkpoint's."""
        if self.parameter.dtype != self.dtype:
            self.matrix.copy_(round_at_random(self.matrix, self.dtype, generator))


def find_targets(model: PreTrainedModel, include: Patterns = None, exclude: Patterns = None) -> list[Target]:
    """The selected matrices of the decoder blocks, in the model's order. One that blocks share counts once."""
    modules = {module: name for name, module in model.named_modules()}
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    devices = execution_devices(model)
    found: dict[str, Target] = {}
    for index, block in enumerate(find_blocks(model)):
        for matrix in find_matrices(block):
            weight = getattr(matrix.module, matrix.attribute)
            if not isinstance(weight, nn.Parameter):
                raise LadderError(f"{modules[matrix.module]} has a parametrization or pruning hook: remove it first.")
            name = names[id(weight)]
            target = Target(name, weight, matrix.transposed, index, weight.dtype, devices[id(weight)], matrix.experts)
            found.setdefault(name.removesuffix(".weight"), target)
    included = set(found) if include is None else _matching(include, list(found), "target_modules")
    excluded = set() if exclude is None else _matching(exclude, list(found), "exclude_modules")
    targets = [target for name, target in found.items() if name in included - excluded]
    if not targets:
        raise LadderError("No matrix is left to prune: check target_modules and exclude_modules.")
    return targets


def find_ends(model: PreTrainedModel) -> list[Target]:
    """The embeddings and the head, which are quantized but never pruned. Tied ones count once."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    devices, found = execution_devices(model), {}
    for module in find_token_tables(model):
        if isinstance(module, nn.Embedding | nn.Linear) and (name := names.get(id(module.weight))):
            weight = cast(nn.Parameter, module.weight)
            found[name] = Target(name, weight, False, -1, weight.dtype, devices[id(weight)])
    return list(found.values())


def _matching(patterns: str | Sequence[str], names: list[str], option: str) -> set[str]:
    """The names that match, as in PEFT: a string is a regular expression for a whole name, a list holds endings."""
    if isinstance(patterns, str):
        expressions = {patterns: ".*" if patterns == "all-linear" else patterns}
    else:
        expressions = {ending: rf"(.*\.)?{re.escape(ending)}" for ending in patterns}
    matched: set[str] = set()
    for pattern, expression in expressions.items():
        # Experts are parameters, and their module's name stands for them all.
        hits = {name for name in names if re.fullmatch(expression, name) or re.fullmatch(expression, _experts(name))}
        if not hits:
            endings = sorted({name.rpartition(".")[2] for name in names})
            raise LadderError(
                f"{option}: {pattern!r} matches no matrix in the decoder blocks. Give a list of name endings "
                f"from {endings}, or one regular expression for whole names such as {names[0]!r}."
            )
        matched |= hits
    return matched


def _experts(name: str) -> str:
    return re.sub(r"(?<=\.experts)\..*", "", name)
