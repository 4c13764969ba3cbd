"""The matrix and inputs on which the reference programs' check values were taken."""

import torch

from hf_ladder import LadderPruningConfig
from hf_ladder.pruning.methods import backend_class

_i, _j, _t = torch.arange(1.0, 7)[:, None], torch.arange(1.0, 17), torch.arange(1.0, 33)[:, None]
WEIGHT = torch.sin(_i * _j + _i)
INPUTS = torch.cos(_t * _j / 7) + 0.5 * torch.sin(_t + _j**2)


def factors_for(backend, inputs, gradients=None):
    """Those of the inputs, and of the outputs."""
    if backend.input_statistic == "none":
        return {}, {}
    hessian = 2 * inputs.T @ inputs
    factors = backend.factor_inputs(hessian.diagonal() if backend.input_statistic == "diagonal" else hessian)
    return factors, backend.factor_outputs((gradients.T @ gradients)[None]) if backend.needs_output_statistic else {}


def backend_named(name):
    return backend_class(LadderPruningConfig(backend=name))
