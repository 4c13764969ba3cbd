"""The paper's sampler: random windows that lie within one document of C4's first training shard."""

import random
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from hf_ladder.data.sources import stream_dataset
from hf_ladder.data.windows import require_tokenizer
from hf_ladder.errors import LadderError

_DATASET = "allenai/c4"
_SHARD = "en/c4-train.00000-of-01024.json.gz"
_DOCUMENTS = 2048


def sample_c4(
    tokenizer: Any, count: int, length: int, seed: int, is_calibration: bool
) -> tuple[Tensor, dict[str, Any]]:
    require_tokenizer(tokenizer)
    records = stream_dataset(_DATASET, data_files={"train": _SHARD})
    # Training would draw the paper's few documents many times over.
    wanted = _DOCUMENTS if is_calibration else max(_DOCUMENTS, 4 * count)
    texts = list(islice((record["text"] for record in records if record["text"].strip()), wanted))
    *bodies, separator = tokenizer([*texts, " "], add_special_tokens=False, verbose=False)["input_ids"]
    documents = [body + separator for body in bodies]
    eligible = [index for index, document in enumerate(documents) if len(document) >= length]
    if not eligible:
        raise LadderError(f"None of C4's first {len(texts)} documents has {length} tokens: lower seq_len.")
    draws = random.Random(seed)
    chosen, offsets = [], []
    for _ in range(count):
        chosen.append(draws.choice(eligible))
        offsets.append(draws.randint(0, len(documents[chosen[-1]]) - length))
    rows = [documents[index][offset : offset + length] for index, offset in zip(chosen, offsets, strict=True)]
    provenance = {
        "source": "c4",
        "dataset": _DATASET,
        "file": _SHARD,
        "documents": chosen,
        "offsets": offsets,
    }
    return torch.tensor(rows), provenance
