"""The tensors that a run keeps between its steps, each by the name of its matrix. A checkpoint holds them all."""

import dataclasses
from dataclasses import dataclass
from typing import NotRequired, Self, TypedDict

from torch import Tensor

from hf_ladder.family.quantized import PackedCodes
from hf_ladder.utils.tensor_store import Store, Tensors, Workspace


class PackedMask(TypedDict):
    bits: Tensor


class Solution(PackedMask):
    weight: Tensor


class ExactCandidate(Solution):
    #: How many weights it removes.
    count: Tensor


class FastCandidate(PackedMask):
    #: It is kept as a change, so that it outlives small changes to the weights under it.
    change: Tensor
    #: Where the change is held as bytes, what its rows and its columns are to be multiplied by.
    rows: NotRequired[Tensor]
    columns: NotRequired[Tensor]


class SavedWeight(TypedDict):
    weight: Tensor


class Survivors(TypedDict):
    values: Tensor


class FisherSums(TypedDict):
    #: The diagonal blocks of Σ f·fᵀ, and the number of tokens in that sum.
    blocks: Tensor
    tokens: Tensor


class Offsets(TypedDict):
    #: How far each matrix's sparsity lies from the whole model's.
    values: Tensor


@dataclass(frozen=True)
class Stores:
    masks: Store[PackedMask]
    #: What the backend has made of H and of G.
    input_factors: Store[Tensors]
    output_factors: Store[Tensors]
    fisher_sums: Store[FisherSums]
    fast_candidates: Store[FastCandidate]
    exact_candidates: Store[ExactCandidate]
    #: A baseline's, under the allocation's name.
    offsets: Store[Offsets]
    #: The weights when the processes last averaged their repairs.
    last_averaged: Store[SavedWeight]
    before_repair: Store[Survivors]
    #: While a rung is quantized: its codes, and the weights that pruning will go on from.
    codes: Store[PackedCodes]
    before_rounding: Store[SavedWeight]

    @classmethod
    def create(cls, workspace: Workspace) -> Self:
        working = {field.name: workspace.working_store() for field in dataclasses.fields(cls)}
        return cls(**working | {"before_repair": workspace.host_store(), "before_rounding": workspace.host_store()})

    def forget_statistics(self) -> None:
        for store in (self.input_factors, self.output_factors, self.fisher_sums):
            store.clear()

    def by_name(self) -> dict[str, Store[Tensors]]:
        return dict(vars(self))
