"""Between the names that a checkpoint's files give their tensors and those that transformers gives them in memory."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack

from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from hf_ladder.models.placement import real_tensors
from hf_ladder.utils.tensor_store import Tensors

logger = logging.getLogger(__name__)


class NameMap:
    """Follows the checkpoint's `names` through the conversions that `from_pretrained` would apply to them."""

    def __init__(self, model: PreTrainedModel, names: Sequence[str]) -> None:
        self._model, own = model, model.state_dict()
        conversions = get_model_conversion_mapping(model)
        renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        converters = [each for each in conversions if isinstance(each, WeightConverter)]
        #: The model's name for each tensor that is loaded as it is.
        self.renamed: dict[str, str] = {}
        #: Those that are fused, split or transposed as they load, as experts are.
        self.converted: set[str] = set()
        self.unloaded: list[str] = []
        for name in sorted(names, key=dot_natural_key):
            target, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, own)
            if target not in own and name in own:
                target, pattern = name, None
            if target not in own:
                self.unloaded.append(name)
            elif pattern is None:
                self.renamed[name] = target
            else:
                self.converted.add(name)
        #: What `save_pretrained` undoes.
        self.conversions: list[WeightRenaming | WeightConverter] = [each for each in conversions if each.was_used()]

    def checkpoint_tensors(self) -> Tensors:
        """The model's tensors as the checkpoint holds them. Of those that are tied, it has the same ones."""
        own = real_tensors(self._model)
        tensors = {name: own[target] for name, target in self.renamed.items()}
        placed = {tensor.data_ptr() for tensor in tensors.values()}
        others = {}
        for name, tensor in own.items():
            if tensor.data_ptr() not in placed:
                placed.add(tensor.data_ptr())
                others[name] = tensor
        with ExitStack() as undo:
            undo.callback(
                setattr, self._model, "_weight_conversions", getattr(self._model, "_weight_conversions", None)
            )
            self._model._weight_conversions = self.conversions
            others = revert_weight_conversion(self._model, others)
        for name, tensor in others.items():
            bare = name.removeprefix(f"{self._model.base_model_prefix}.")
            tensors[bare if bare in self.converted else name] = tensor
        if lost := self.converted - tensors.keys():
            logger.warning("transformers cannot write %s as the base has it, so it keeps its own layout.", min(lost))
        return tensors
