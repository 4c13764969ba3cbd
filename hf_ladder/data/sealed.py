"""Keeping a run's rows in a checkpoint, encrypted with the user's own data as the key.

Checkpoints lie in a family's folder, which gets copied and uploaded, and a killed run cannot delete them. So they never
hold text that can be read. A run that resumes is given the same data again, and only that opens them. The rows that
the model wrote are encrypted too, since they hold the user's prompts and may quote the rest.
"""

import hashlib
import secrets
from pathlib import Path

import numpy
from safetensors.torch import load, save

from hf_ladder.data.given import GivenRows
from hf_ladder.data.rows import Kinds, kinds_from_tensors, kinds_to_tensors

_NONCE_BYTES = 16


def key_of(given: GivenRows | None) -> bytes:
    """The tokens themselves. Their digest would not do, since checkpoints and reports show it."""
    if given is None:
        return b""
    return given.rows.ids.numpy().tobytes() + repr(given.prompts).encode()


def write_sealed(path: Path, kinds: Kinds, key: bytes) -> None:
    nonce = secrets.token_bytes(_NONCE_BYTES)
    path.write_bytes(nonce + _xor_with_keystream(save(kinds_to_tensors(kinds)), nonce + key))


def read_sealed(path: Path, key: bytes) -> Kinds:
    content = path.read_bytes()
    nonce, sealed = content[:_NONCE_BYTES], content[_NONCE_BYTES:]
    return kinds_from_tensors(load(_xor_with_keystream(sealed, nonce + key)))


def _xor_with_keystream(content: bytes, seed: bytes) -> bytes:
    """SHAKE-256 as a stream cipher. The same call encrypts and decrypts."""
    stream = hashlib.shake_256(seed).digest(len(content))
    return (numpy.frombuffer(content, numpy.uint8) ^ numpy.frombuffer(stream, numpy.uint8)).tobytes()
