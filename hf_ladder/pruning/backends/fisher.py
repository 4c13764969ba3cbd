"""The default backend: ADMM on the Kronecker form of the Fisher matrix.

The damage of a change ΔW is about ½·tr(ΔWᵀ·G·ΔW·H), with H the second moment of the matrix's inputs and G
that of the loss's gradients at its outputs (van der Ouderaa et al., 2023). Unlike H alone, this knows
which outputs the loss depends on, and lets rows make up for each other.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from hf_ladder.pruning.backends.admm import Schedule, solve
from hf_ladder.pruning.backends.base import Backend, Factors
from hf_ladder.utils.linalg import matmul


@dataclass(frozen=True)
class Fisher(Backend):
    needs_output_statistic = True

    input_damping: float = 0.05
    output_shrinkage: float = 0.3
    schedule: Schedule = Schedule(iterations=10, mask_iterations=7)
    product_dtype: torch.dtype = torch.float32
    #: ADMM's ρ.
    penalty: float = 0.7

    def factor_inputs(self, hessian: Tensor) -> Factors:
        # The floor keeps an input that calibration barely reached from being given a huge weight.
        variances = hessian.diagonal()
        scale, spectrum, basis = _decompose(
            hessian, 0.01 * variances.masked_fill(variances == 0, torch.nan).nanmedian()
        )
        return {
            "input_scale": scale,
            "input_spectrum": spectrum + self.input_damping,
            "input_basis": basis.to(self.product_dtype),
        }

    def factor_outputs(self, fisher_blocks: Tensor) -> Factors:
        scale, spectrum, basis = _decompose(fisher_blocks, 0.01 * fisher_blocks.diagonal(0, 1, 2).mean())
        return {
            "output_scale": scale.flatten(),
            "output_spectrum": (1 - self.output_shrinkage) * spectrum.flatten() + self.output_shrinkage,
            "output_basis": basis.to(self.product_dtype),
        }

    def prune(self, weight: Tensor, mask: Tensor, count: int, factors: Factors) -> tuple[Tensor, Tensor]:
        inputs, outputs = factors["input_basis"], factors["output_basis"]
        rows, columns = weight.shape
        padding = (0, 0, 0, len(factors["output_scale"]) - rows)
        scale = torch.outer(factors["output_scale"][:rows], factors["input_scale"])
        gain = torch.outer(factors["output_spectrum"] / self.penalty, factors["input_spectrum"]).add_(1).reciprocal_()
        gain = gain.to(inputs.dtype).view(len(outputs), -1, columns)

        def respond(pull: Tensor) -> Tensor:
            rotated = torch.nn.functional.pad(matmul(pull.to(inputs.dtype), inputs), padding)
            rotated = outputs @ (outputs.mT @ rotated.view_as(gain)).mul_(gain)
            return matmul(rotated.view(-1, columns)[:rows], inputs.T)

        scaled, mask = solve(weight * scale, mask, count, respond, self.schedule)
        return scaled.div_(scale), mask


def _decompose(moments: Tensor, floor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Scales, eigenvalues and eigenvectors of the correlation matrix of `moments` + `floor`·I."""
    floor = torch.where(floor > 0, floor, 1.0)  # with no signal at all, this is magnitude pruning
    scale = (moments.diagonal(0, -2, -1) + floor).sqrt()
    correlation = (moments / scale[..., None]).div_(scale[..., None, :])
    correlation.diagonal(0, -2, -1).fill_(1)
    try:
        spectrum, basis = torch.linalg.eigh(correlation)
    except torch.linalg.LinAlgError:  # many equal eigenvalues can keep float32 from converging
        spectrum, basis = torch.linalg.eigh(correlation.double())
    return scale, spectrum.float().clamp_(min=0), basis.float()
