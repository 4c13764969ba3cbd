"""The Kronecker form of the Fisher matrix, which the default backend, repairs and quantization all work from.

The damage of a change ΔW is about ½·tr(ΔWᵀ·G·ΔW·H), with H the second moment of the matrix's inputs and G
that of the loss's gradients at its outputs (van der Ouderaa et al., 2023). Unlike H alone, this knows
which outputs the loss depends on, and lets rows make up for each other.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self, TypedDict

import torch
from torch import Tensor

from hf_ladder.curvature.factoriser import Factoriser
from hf_ladder.utils.linalg import matmul, nonzero_quantile, square_blocks

#: A share of the usual variance. It keeps a channel that calibration barely reached from being given a huge weight.
_VARIANCE_FLOOR = 0.01


class Eigenbasis(TypedDict):
    """H or G, as the scales of its channels and the eigendecomposition of their correlations."""

    scale: Tensor
    spectrum: Tensor
    #: Of each diagonal block. G's are a stack, and H's lie one under the other.
    basis: Tensor


@dataclass(frozen=True)
class Kronecker(Factoriser[Eigenbasis, Eigenbasis]):
    """Factors H and G into their eigenbases."""

    input_statistic = "full"
    needs_output_statistic = takes_blocks = updates_factors = can_repair = follows_dtype = True

    #: More of either trusts the measured correlations less. G needs more, since its sampled labels make it noisy.
    input_damping: float = 0.05
    output_shrinkage: float = 0.3
    matmul_dtype: torch.dtype = torch.float32

    @classmethod
    def for_dtype(cls, dtype: torch.dtype) -> Self:
        return cls(matmul_dtype=dtype)

    def factor_inputs(self, hessian: Tensor) -> Eigenbasis:
        return self.update_inputs(hessian, None)

    def factor_outputs(self, fisher_blocks: Tensor) -> Eigenbasis:
        return self.update_outputs(fisher_blocks, None)

    def update_inputs(self, hessian: Tensor, earlier: Eigenbasis | None) -> Eigenbasis:
        blocks, scales, spectra = square_blocks(hessian), [], []
        variances = torch.cat([block.diagonal() for block in blocks])
        floor = _VARIANCE_FLOOR * nonzero_quantile(variances, 0.5)
        basis = earlier["basis"] if earlier else torch.zeros_like(hessian, dtype=self.matmul_dtype)
        for block, vectors in zip(blocks, square_blocks(basis), strict=True):
            scale, spectrum, found = _decompose(block, floor, vectors if earlier else None)
            vectors.copy_(found)
            scales.append(scale)
            spectra.append(spectrum)
        return {"scale": torch.cat(scales), "spectrum": torch.cat(spectra) + self.input_damping, "basis": basis}

    def update_outputs(self, fisher_blocks: Tensor, earlier: Eigenbasis | None) -> Eigenbasis:
        floor = _VARIANCE_FLOOR * fisher_blocks.diagonal(0, 1, 2).mean()
        scale, spectrum, basis = _decompose(fisher_blocks, floor, earlier["basis"] if earlier else None)
        spectrum = (1 - self.output_shrinkage) * spectrum.flatten() + self.output_shrinkage
        return {"scale": scale.flatten(), "spectrum": spectrum, "basis": basis.to(self.matmul_dtype)}

    def inverse_curvatures(self, inputs: Eigenbasis, outputs: Eigenbasis) -> tuple[Tensor, Tensor]:
        return outputs["scale"] ** -2, inputs["scale"] ** -2


def responder(inputs: Eigenbasis, outputs: Eigenbasis, penalty: float) -> Callable[[Tensor], Tensor]:
    """Make the function that applies (G ⊗ H / `penalty` + I)⁻¹, with G and H as correlations.

    In their eigenbases, that only scales each weight.
    """
    right, left = inputs["basis"], outputs["basis"]
    gain = torch.outer(outputs["spectrum"] / penalty, inputs["spectrum"]).add_(1).reciprocal_()
    gain = gain.to(right.dtype).view(len(left), -1, len(right))

    def respond(pull: Tensor) -> Tensor:
        rows, columns = pull.shape
        rotated = rotate(pull.to(right.dtype), right)
        if padding := len(outputs["scale"]) - rows:
            rotated = torch.nn.functional.pad(rotated, (0, 0, 0, padding))
        rotated = left @ (left.mT @ rotated.view_as(gain)).mul_(gain)
        return rotate(rotated.view(-1, columns)[:rows], right, back=True)

    return respond


def rotate(rows: Tensor, basis: Tensor, back: bool = False) -> Tensor:
    """Turn each row into H's eigenbasis, or `back` from it."""
    pieces = []
    for columns, vectors in zip(rows.split(basis.shape[1], 1), square_blocks(basis), strict=True):
        pieces.append(matmul(columns, vectors.T if back else vectors))
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)


def _decompose(moments: Tensor, floor: Tensor, basis: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Find the scales, eigenvalues and eigenvectors of the correlation matrix of `moments` + `floor`·I.

    Given an earlier `basis`, it keeps that, and measures only the variance along each vector (George et al., 2018).
    """
    floor = torch.where(floor > 0, floor, 1.0)  # with no signal at all, this is magnitude pruning
    scale = (moments.diagonal(0, -2, -1) + floor).sqrt()
    correlation = (moments / scale[..., None]).div_(scale[..., None, :])
    correlation.diagonal(0, -2, -1).fill_(1)
    if basis is not None:
        vectors = basis.float()
        product = matmul(correlation, vectors) if vectors.ndim == 2 else correlation @ vectors
        return scale, product.mul_(vectors).sum(-2).clamp_(min=0), basis
    try:
        spectrum, basis = torch.linalg.eigh(correlation)
    except torch.linalg.LinAlgError:  # many equal eigenvalues can keep float32 from converging
        spectrum, basis = torch.linalg.eigh(correlation.double())
    return scale, spectrum.float().clamp_(min=0), basis.float()
