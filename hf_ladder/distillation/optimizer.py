"""The optimiser of a lean distillation, which holds one byte for each 16-bit weight where Adam in float32 holds ten."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from transformers.optimization import Adafactor

from hf_ladder.utils.bits import count_nonzero

#: The remainder's steps in one `eps` of the weight. Rounding leaves at most half of that, so they fit in a byte.
_REMAINDER_STEPS = 254
#: Without momentum, it takes steps this much longer to gain what Adam does. It was tuned on pythia-70m.
RATE_FACTOR = 1.5
_ABSOLUTE_RATE = {"scale_parameter": False, "relative_step": False}


class LeanAdafactor(torch.optim.Optimizer):
    """Adafactor (Shazeer and Stern, 2018) with no momentum, run on a float32 copy of one parameter at a time.

    What rounding to 16 bits leaves out is kept in a byte. Stochastic rounding would need none, but over hundreds of
    small updates its noise adds up to more than they do.
    """

    def __init__(self, params: Iterable[nn.Parameter] | Iterable[dict[str, Any]], lr: float) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad, group["lr"], group["weight_decay"])

    def _update(self, parameter: nn.Parameter, gradient: Tensor, rate: float, decay: float) -> None:
        # Adafactor takes the zeros of a masked gradient for small values, and would make up for them with longer steps.
        if not (density := count_nonzero(gradient) / gradient.numel()):
            return
        state, step = self.state[parameter], torch.finfo(parameter.dtype).eps / _REMAINDER_STEPS
        exact = parameter.detach().float()
        if "remainder" in state:
            exact.addcmul_(exact, state["remainder"], value=step)
        exact.grad = gradient.float()
        factor = RATE_FACTOR * math.sqrt(density)
        inner = Adafactor([exact], rate * factor, weight_decay=decay / factor, **_ABSOLUTE_RATE)
        inner.state[exact] = state.setdefault("moments", {})
        inner.step()
        exact.grad = None
        if parameter.dtype != torch.float32:
            parameter.copy_(exact)
            # Very near 0, float16 is coarser than its eps, and some of the remainder is lost.
            steps = exact.div_(parameter).sub_(1).div_(step).nan_to_num_()
            state["remainder"] = steps.clamp_(-127, 127).round_().to(torch.int8)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch would convert every tensor to its parameter's dtype."""
        super().load_state_dict(state_dict | {"state": {}})
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        for number, state in state_dict["state"].items():
            self.state[parameters[number]] = send_to_device(state, parameters[number].device)
