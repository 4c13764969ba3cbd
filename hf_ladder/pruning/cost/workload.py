"""A run, as far as its cost depends on it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from transformers import PreTrainedModel

from hf_ladder.models.modes import working_dtype
from hf_ladder.models.targets import Target
from hf_ladder.pruning.backends.base import AnyBackend
from hf_ladder.pruning.settings import Settings
from hf_ladder.utils.linalg import block_width, has_fast_bfloat16
from hf_ladder.utils.tensor_store import Workspace


@dataclass(frozen=True)
class Workload:
    model: PreTrainedModel
    targets: Sequence[Target]
    settings: Settings
    workspace: Workspace
    #: Where the model would run, if it is a skeleton.
    device: torch.device | None = None
    dense_model: PreTrainedModel | None = None
    #: Whether the model writes the calibration set too, and not only the rows that go with it.
    is_self_calibrated: bool = False
    prunes: bool = True
    quantizes: bool = False
    processes: int = 1

    @property
    def backend(self) -> type[AnyBackend]:
        return self.settings.backend

    @property
    def tokens(self) -> int:
        return (self.settings.num_samples + self.settings.seeded_rows) * self.settings.seq_len

    @property
    def batch_tokens(self) -> int:
        return min(self.tokens, self.settings.batch_size * self.settings.seq_len)

    @property
    def block_input_bytes(self) -> int:
        """Of all the blocks, for one batch."""
        embeddings, device = self.model.get_input_embeddings().weight, self.targets[0].device
        token_bytes = embeddings.shape[1] * working_dtype(embeddings.dtype, device).itemsize
        return (self.targets[-1].block + 1) * self.batch_tokens * token_bytes

    def matmul_dtype(self, device: torch.device) -> torch.dtype:
        """Of the products that may be approximate. A GPU that is not here is taken to have bfloat16."""
        is_absent = device.type == "cuda" and not torch.cuda.is_available()
        in_bfloat16 = self.settings.allows_approximation and (is_absent or has_fast_bfloat16(device))
        return torch.bfloat16 if in_bfloat16 else torch.float32

    def factor_dtype(self, device: torch.device) -> torch.dtype:
        return self.matmul_dtype(device) if self.backend.costs.follows_dtype else torch.float32

    def factorised_width(self, target: Target) -> int:
        return block_width(target.matrix.shape[-1], self.settings.widest_block)

    @cached_property
    def distinct_inputs(self) -> list[Target]:
        """A target for each H that is held whole.

        This is a guess, without a forward pass: siblings of one width share an input, unless the last closes the layer.
        """
        if self.backend.input_statistic != "full":
            return []
        siblings = defaultdict(list)
        for target in self.targets:
            siblings[target.name.removesuffix(".weight").rpartition(".")[0]].append(target)
        chosen = []
        for *others, last in siblings.values():
            one_of_each_width = {target.matrix.shape[-1]: target for target in others}
            chosen += [*one_of_each_width.values(), last]
        return chosen
