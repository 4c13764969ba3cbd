"""The matrix and inputs on which the reference programs' check values were taken."""

import torch

_i, _j, _t = torch.arange(1.0, 7)[:, None], torch.arange(1.0, 17), torch.arange(1.0, 33)[:, None]
WEIGHT = torch.sin(_i * _j + _i)
INPUTS = torch.cos(_t * _j / 7) + 0.5 * torch.sin(_t + _j**2)
