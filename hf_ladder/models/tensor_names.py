"""Between the names that a checkpoint's files give their tensors and those that transformers gives them in memory."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from torch import Tensor
from transformers import PreTrainedModel

from hf_ladder.errors import LadderError
from hf_ladder.models.placement import real_tensors
from hf_ladder.utils.tensor_store import Tensors

logger = logging.getLogger(__name__)


class UnknownConversions(LadderError):
    """This version of transformers does not show how it converts a checkpoint's tensors."""


class NameMap:
    """Follows the checkpoint's `names` through the conversions that `from_pretrained` would apply to them."""

    def __init__(self, model: PreTrainedModel, names: Sequence[str]) -> None:
        # These are private to transformers. If one is renamed, only what needs a checkpoint's names should fail.
        try:
            from transformers.conversion_mapping import get_model_conversion_mapping
            from transformers.core_model_loading import (
                WeightConverter,
                WeightRenaming,
                dot_natural_key,
                rename_source_key,
                revert_weight_conversion,
            )
        except ImportError as error:
            raise UnknownConversions(
                f"hf-ladder cannot follow how this version of transformers renames tensors: upgrade it. ({error})"
            ) from error
        self._model, self._revert, own = model, revert_weight_conversion, model.state_dict()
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
        self.conversions = [each for each in conversions if each.was_used()]

    def checkpoint_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """The model's tensors as the checkpoint holds them. Of those that are tied, it has the same ones."""
        own = real_tensors(self._model)
        yield from ((name, own[target]) for name, target in self.renamed.items())
        placed = {own[target].data_ptr() for target in self.renamed.values()}
        # Undoing a conversion may copy its tensors, so it is done for one block at a time.
        by_block: dict[str, Tensors] = defaultdict(dict)
        for name, tensor in own.items():
            if tensor.data_ptr() not in placed:
                placed.add(tensor.data_ptr())
                block = re.match(r".*?\.\d+\.", name)
                by_block[block[0] if block else ""][name] = tensor
        lost = set(self.converted)
        for tensors in by_block.values():
            for name, tensor in self._unconverted(tensors).items():
                bare = name.removeprefix(f"{self._model.base_model_prefix}.")
                stored_name = bare if bare in self.converted else name
                lost.discard(stored_name)
                yield stored_name, tensor
        if lost:
            logger.warning("transformers cannot write %s as the base has it, so it keeps its own layout.", min(lost))

    def _unconverted(self, tensors: Tensors) -> Tensors:
        model = self._model
        with ExitStack() as undo:
            undo.callback(setattr, model, "_weight_conversions", getattr(model, "_weight_conversions", None))
            model._weight_conversions = self.conversions
            return self._revert(model, tensors)
