"""What a family keeps of its base checkpoint, so that an export is that checkpoint with other values."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ..store import Tensors

#: Holds the base's files in a family. The family's own config and tokenizer, which loading reads, lie beside it.
FOLDER = "original"

TOKENIZER_FILE = re.compile(
    r"(tokenizer(_config)?|special_tokens_map|added_tokens|vocab|tekken|chat_template)\.json|(vocab|merges)\.txt"
    r"|(tokenizer|spiece|sentencepiece\.bpe|tiktoken)\.model(\.v\d+)?|\w+\.tiktoken"
    r"|(chat_template|additional_chat_templates/[\w-]+)\.jinja"
)
LICENCE_FILE = re.compile(
    r"((model[_-])?licen[cs]e|notice|copying|((acceptable|prohibited)[_-])?us(e|age)[_-]policy)"
    r"([_.-](model|code|data|weights|apache|mit))?(\.(txt|md|rst|pdf))?",
    re.IGNORECASE,
)
_CONFIG_FILE = re.compile(r"((generation|processor|(video_)?preprocessor|audio_tokenizer)_)?config\.json")


def is_carried(name: str) -> bool:
    """A list of what may be copied, since a local folder can hold anything private beside a checkpoint."""
    return any(pattern.fullmatch(name) for pattern in (_CONFIG_FILE, TOKENIZER_FILE, LICENCE_FILE))


@dataclass(frozen=True)
class Original:
    """The two functions read, or download, only when a rung is saved or exported."""

    #: Of all the tensors in the base's files. Empty if they cannot stand for the model's, as in a quantised base.
    tensor_names: tuple[str, ...]
    #: The config, tokenizer, processor and licence files, by name.
    files: Callable[[], Mapping[str, bytes]]
    #: The tensors that the causal language model does not load, such as a vision tower's.
    unloaded: Callable[[], Tensors]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Original":
        return self  # it never changes, so copies of a model can share it
