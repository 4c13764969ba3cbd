"""From the head's input to logits, a few tokens at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_ladder.models.modes import holding
from hf_ladder.models.placement import head_device, input_device, real_tensors
from hf_ladder.utils.linalg import matmul

#: Takes a gradient at the logits back to the head's input.
Pullback = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class LinearHead:
    """A head whose output is the logits, or becomes them by a soft cap: cap · tanh(output / cap)."""

    weight: Tensor
    bias: Tensor | None
    centre: Tensor | None = None
    cap: float | None = None
    #: Added to the logits, after any cap.
    offsets: Tensor | None = None

    @property
    def vocabulary_size(self) -> int:
        return len(self.weight)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self._capped_outputs(hidden)
        return logits if self.offsets is None else logits.add_(self.offsets)

    def differentiate(self, hidden: Tensor) -> tuple[Tensor, Pullback]:
        logits = self._capped_outputs(hidden)
        slopes = None if self.cap is None else 1 - (logits / self.cap).square_()

        def pull_back(gradient: Tensor) -> Tensor:
            return matmul((gradient if slopes is None else gradient * slopes).to(self.weight.dtype), self.weight)

        return logits if self.offsets is None else logits.add_(self.offsets), pull_back

    def to(self, device: torch.device) -> "LinearHead":
        return replace(self, weight=self.weight.to(device), bias=None if self.bias is None else self.bias.to(device))

    def in_bfloat16(self, centre: Tensor) -> "LinearHead":
        """The same probabilities from bfloat16 products, for inputs near `centre`.

        Logits often share an offset in the hundreds, which would use up bfloat16's few digits. Taking the
        mean out of both factors removes it, and softmax does not notice. A cap would, so there the weights keep theirs.
        """
        mean = self.weight.mean(0) if self.cap is None else 0
        weights, biases = [], []
        for rows in self.weight.split(2048):  # so that no float32 copy of the whole head is made
            centred = rows.float() - mean
            weights.append(centred.bfloat16())
            biases.append(centred @ centre)
        bias = torch.cat(biases)
        return LinearHead(torch.cat(weights), bias if self.bias is None else bias + self.bias, centre, self.cap)

    def sampled(self, tokens: Tensor, chances: Tensor) -> "LinearHead":
        """A head of only `tokens`, each standing for 1 / chance like it, so the softmax's sum stays unbiased."""
        bias = None if self.bias is None else self.bias[tokens]
        return replace(self, weight=self.weight.index_select(0, tokens), bias=bias, offsets=-chances.log())

    def _capped_outputs(self, hidden: Tensor) -> Tensor:
        hidden = hidden if self.centre is None else hidden - self.centre
        outputs = matmul(hidden.to(self.weight.dtype), self.weight.T).float()
        outputs = outputs if self.bias is None else outputs.add_(self.bias)
        return outputs if self.cap is None else outputs.div_(self.cap).tanh_().mul_(self.cap)


@dataclass(frozen=True)
class ModelHead:
    """Any other head, such as one whose logits the model scales afterwards."""

    model: PreTrainedModel
    vocabulary_size: int
    #: To use in the place of whatever weight the model's head has by then.
    weight: Tensor | None = None

    def logits(self, hidden: Tensor) -> Tensor:
        head = self.model.get_output_embeddings()
        inputs = hidden[None].to(head_device(self.model), self.model.dtype)
        own = {} if self.weight is None else {head.weight: self.weight}
        with holding(own), head.register_forward_pre_hook(lambda module, args: (inputs,)):
            return _one_token_logits(self.model)[0].float().to(hidden.device)

    def differentiate(self, hidden: Tensor) -> tuple[Tensor, Pullback]:
        with torch.enable_grad():
            hidden = hidden.detach().requires_grad_()
            logits = self.logits(hidden)
        return logits.detach(), lambda gradient: torch.autograd.grad(logits, hidden, gradient, retain_graph=True)[0]


@dataclass(frozen=True)
class NoHead:
    """Stands in for a head where the outputs are logits already, as when the head is trained inside the model."""

    vocabulary_size: int

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden.float()

    def differentiate(self, hidden: Tensor) -> tuple[Tensor, Pullback]:
        return self.logits(hidden), lambda gradient: gradient


Head = LinearHead | ModelHead | NoHead


def logit_cap(model: PreTrainedModel) -> float | None:
    return getattr(model.config.get_text_config(), "final_logit_softcapping", None)


def find_head(model: PreTrainedModel) -> Head:
    """The model's head: a `LinearHead` if a trial shows that the model does no more to its output than cap it."""
    head, device = model.get_output_embeddings(), head_device(model)
    if type(head) is nn.Linear and isinstance(head.weight, nn.Parameter):  # the sparse runtime may hold it as codes
        cap = logit_cap(model)
        # A cap leaves small logits almost as they are, so the test uses large ones.
        marker = torch.linspace(-100, 100, head.out_features, device=device).to(head.weight.dtype)
        expected = marker if cap is None else (marker / cap).tanh() * cap
        with head.register_forward_hook(lambda module, args, output: marker.expand_as(output).clone()):
            if torch.equal(_one_token_logits(model).flatten().float().cpu(), expected.float().cpu()):
                tensors = real_tensors(head)  # an offloaded weight is fetched once, and not for each batch
                return LinearHead(tensors["weight"], tensors.get("bias"), cap=cap).to(device)
    return ModelHead(model, _one_token_logits(model).shape[-1])


def pinned(head: Head) -> Head:
    """A head that stays as it is when the model's head is given another weight by `holding`."""
    if isinstance(head, ModelHead):
        return replace(head, weight=head.model.get_output_embeddings().weight.data)
    return head


def _one_token_logits(model: PreTrainedModel) -> Tensor:
    return model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=input_device(model)), use_cache=False)[0]
