"""Where a model keeps its decoder blocks and their matrices. The quirks of architectures are here."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hf_ladder.errors import LadderError

_OTHER_MODALITY = re.compile(r"vision|visual|image|audio|speech|multi_modal")
#: Modules that choose experts, or tokens to attend to. A small error there changes the choice.
_CHOOSER = re.compile(r"router|indexer")
_GATE = re.compile(r"(^|_)gate$")
#: Embeddings of anything but a token. They are small, and a model's code often slices or extends them.
_NOT_OF_TOKENS = re.compile(r"pos|wpe|type|segment|lang_|relative|bias")


@dataclass(frozen=True)
class Matrix:
    """A parameter that holds one matrix, or a stack with one for each expert."""

    module: nn.Module
    attribute: str
    #: Stored as (inputs, outputs).
    transposed: bool
    experts: int | None = None


def find_blocks(model: PreTrainedModel) -> list[nn.Module]:
    """The largest list of blocks in the text decoder, and any other of its length: some models run two."""
    stacks = list(_block_lists(model.get_decoder())) or list(_block_lists(model))
    if not stacks:
        raise LadderError(f"{type(model).__name__} has no stack of decoder blocks to prune.")
    largest = max(stacks, key=lambda stack: sum(parameter.numel() for parameter in stack.parameters()))
    return list(dict.fromkeys(block for stack in stacks if len(stack) == len(largest) for block in stack))


def find_matrices(module: nn.Module) -> Iterator[Matrix]:
    """The matrices in a block, in order, but for its routers."""
    yield from _own_matrices(module)
    children = dict(module.named_children())
    if isinstance(children.get("experts"), nn.ModuleList):
        raise LadderError(
            f"{type(module).__name__} keeps each expert in a module of its own. Only the fused experts of "
            "transformers' built-in models can be pruned: load the model without trust_remote_code."
        )
    for name, child in children.items():
        if not (_CHOOSER.search(name) or ("experts" in children and _GATE.search(name))):
            yield from find_matrices(child)


def find_token_tables(model: PreTrainedModel) -> list[nn.Module]:
    """The input embeddings, the head, and any further embeddings of text, such as Gemma 4's for each block."""
    further = [
        module
        for name, module in model.named_modules()
        if isinstance(module, nn.Embedding) and is_for_text(name) and not _NOT_OF_TOKENS.search(name)
    ]
    return list(dict.fromkeys([model.get_input_embeddings(), model.get_output_embeddings(), *further]))


def is_for_text(name: str) -> bool:
    """Whether a parameter is not of a vision or audio tower, or of what joins one to the decoder."""
    return not _OTHER_MODALITY.search(name)


def is_of_router(name: str) -> bool:
    return any(_CHOOSER.search(part) or _GATE.search(part) for part in name.split(".")[:-1])


def block_configs(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    """The settings of each of the text decoder's blocks. Where blocks differ in one, the config refuses to give it."""
    text = config.get_text_config()
    if text.is_heterogeneous:
        return list(text.per_layer_config)
    return [text] * (getattr(text, "num_hidden_layers", None) or 1)


def largest_setting(config: PreTrainedConfig, name: str) -> int | None:
    """The most that any block has of a count, such as its heads. None if the config has no such count."""
    counts = [getattr(block, name, None) for block in block_configs(config)]
    return max((count for count in counts if isinstance(count, int)), default=None)


def context_length(config: PreTrainedConfig) -> int | None:
    names = ("max_position_embeddings", "max_seq_len", "max_target_positions")
    lengths = (largest_setting(config, name) for name in names)
    return min((length for length in lengths if length and length > 0), default=None)


def _block_lists(module: nn.Module) -> Iterator[nn.ModuleList]:
    for name, child in module.named_children():
        if _OTHER_MODALITY.search(name):
            continue
        if not isinstance(child, nn.ModuleList):
            yield from _block_lists(child)
        elif any(
            isinstance(part, nn.Linear | Conv1D) for block in child for part in block.modules() if part is not block
        ):
            yield child


def _own_matrices(module: nn.Module) -> Iterator[Matrix]:
    if isinstance(module, nn.Linear | Conv1D):
        # DeepSeek-V4 has a Linear whose groups of rows each read an input of their own.
        yield Matrix(module, "weight", isinstance(module, Conv1D), getattr(module, "n_groups", None))
    elif "Expert" in type(module).__name__:
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.ndim == 3:
                yield Matrix(module, name, _experts_are_transposed(module), len(parameter))
            elif parameter.ndim == 2 and hasattr(module, "moe_num_experts"):  # DBRX
                yield Matrix(module, name, name == "w2", getattr(module, "moe_num_experts"))  # noqa: B009


def _experts_are_transposed(module: nn.Module) -> bool:
    own = dict(module.named_parameters(recurse=False))
    # Llama 4 has no flag. A wrong guess does no harm in silence: the products then go unrecognised, which is an error.
    guess = "gate_up_proj" in own and own["gate_up_proj"].shape[1] == own["down_proj"].shape[2]
    return getattr(module, "is_transposed", guess)
