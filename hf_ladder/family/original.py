"""What a family keeps of its base checkpoint, so that an export is that checkpoint with other values."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PureWindowsPath

from hf_ladder.utils.tensor_store import Tensors

#: Holds the base's files in a family. The family's own config and tokenizer, which loading reads, lie beside it.
FOLDER = "original"

TOKENIZER_FILE = re.compile(
    r"(tokenizer(_config)?|special_tokens_map|added_tokens|vocab|tekken|chat_template)\.json|(vocab|merges)\.txt"
    r"|(tokenizer|spiece|sentencepiece\.bpe|tiktoken)\.model(\.v\d+)?|\w+\.tiktoken"
    r"|(chat_template|additional_chat_templates/[\w-]+)\.jinja"
)
#: Upper case may go on as it likes, as in LICENSE_LLAMA. Lower case may not, for the sake of license_key.txt.
LICENCE_FILE = re.compile(
    r"((?i:(model[_-])?licen[cs]e|(third[_-]party[_-])?notices?|copying|terms([_-]of[_-]use)?"
    r"|((acceptable|prohibited)[_-])?us(e|age)[_-]policy)|LICEN[CS]E[_.-](?!KEY)[A-Z0-9][A-Za-z0-9_.-]*)"
    r"(?i:\.(txt|md|rst|pdf|html))?"
)
_CONFIG_FILE = re.compile(r"((generation|processor|(video_)?preprocessor|audio_tokenizer)_)?config\.json")


def is_carried(name: str) -> bool:
    """Whether a base's file is copied. Only known names are, since a local folder can hold anything private."""
    return any(pattern.fullmatch(name) for pattern in (_CONFIG_FILE, TOKENIZER_FILE, LICENCE_FILE))


def without_local_paths(config: bytes) -> bytes:
    """A config's JSON without the paths that transformers and trainers write there. One with none stays as it is."""

    def is_path(key: str, value: object) -> bool:
        if not (key.endswith(("_path", "_file", "_dir")) and isinstance(value, str)):
            return False
        return value.startswith(("/", "~", ".")) or PureWindowsPath(value).is_absolute() or value.count("/") > 1

    with suppress(ValueError):  # it is no JSON
        cleaned = json.loads(config, object_pairs_hook=lambda pairs: dict(pair for pair in pairs if not is_path(*pair)))
        if cleaned != json.loads(config):
            return (json.dumps(cleaned, indent=2, ensure_ascii=False) + "\n").encode()
    return config


@dataclass(frozen=True)
class Original:
    """The base's files and spare tensors. They are read, or downloaded, only when a rung is saved or exported."""

    #: Of all the tensors in the base's files.
    tensor_names: tuple[str, ...]
    #: The config, tokenizer, processor and licence files, by name.
    files: Callable[[], Mapping[str, bytes]]
    #: The tensors that the causal language model does not load, such as a vision tower's.
    unloaded: Callable[[], Tensors]

    def __deepcopy__(self, memo: dict[int, object]) -> "Original":
        return self  # it never changes, so copies of a model can share it
