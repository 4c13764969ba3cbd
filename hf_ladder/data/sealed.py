"""Keeping a run's sequences in a checkpoint, encrypted with the user's own data as the key.

Checkpoints lie in a family's folder, which gets copied and uploaded, and a killed run cannot delete them. So they never
hold text that can be read. A run that resumes is given the same data again, and only that opens them. What the model
wrote is encrypted too, since it holds the user's prompts and may quote the rest.
"""

import hashlib
import secrets
from pathlib import Path

import numpy
from safetensors.torch import load, save
from torch import Tensor

from hf_ladder.data.given import GivenSequences
from hf_ladder.data.sequences import Kinds, Sequences

_NONCE_BYTES = 16


def key_of(given: GivenSequences | None) -> bytes:
    """The key: the user's tokens themselves. Their digest would not do, since checkpoints and reports show it."""
    if given is None:
        return b""
    return given.sequences.ids.numpy().tobytes() + repr(given.prompts).encode()


def write_sealed(path: Path, kinds: Kinds, key: bytes) -> None:
    tensors, nonce = dict[str, Tensor](), secrets.token_bytes(_NONCE_BYTES)
    for number, (kind, sequences) in enumerate(kinds.items()):  # safetensors sorts its names, so numbers keep the order
        tensors |= {f"{number:02}/{kind}/{field}": tensor.clone() for field, tensor in vars(sequences).items()}
    path.write_bytes(nonce + _xor_with_keystream(save(tensors), nonce + key))


def read_sealed(path: Path, key: bytes) -> Kinds:
    content = path.read_bytes()
    tensors = load(_xor_with_keystream(content[_NONCE_BYTES:], content[:_NONCE_BYTES] + key))
    stems = sorted({name.rpartition("/")[0] for name in tensors})
    return {stem.partition("/")[2]: Sequences(tensors[f"{stem}/ids"], tensors[f"{stem}/is_prompt"]) for stem in stems}


def _xor_with_keystream(content: bytes, seed: bytes) -> bytes:
    """Encrypt or decrypt, with SHAKE-256 as a stream cipher."""
    stream = hashlib.shake_256(seed).digest(len(content))
    return (numpy.frombuffer(content, numpy.uint8) ^ numpy.frombuffer(stream, numpy.uint8)).tobytes()
