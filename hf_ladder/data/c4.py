"""The paper's sampler: random windows that lie within one document of C4's first training shard."""

import random
from itertools import islice

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from hf_ladder.data.hub_datasets import C4_DATASET, C4_SHARDS, stream_corpus
from hf_ladder.data.windows import require_tokenizer
from hf_ladder.errors import LadderError
from hf_ladder.family.entries import DataOrigin

_DOCUMENTS = 2048


def sample_c4(
    tokenizer: PreTrainedTokenizerBase, count: int, length: int, seed: int, is_calibration: bool
) -> tuple[Tensor, DataOrigin]:
    require_tokenizer(tokenizer)
    # Training would draw the paper's few documents many times over.
    wanted = _DOCUMENTS if is_calibration else max(_DOCUMENTS, 4 * count)
    texts = list(islice(filter(str.strip, stream_corpus("c4", "train")), wanted))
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
    origin = DataOrigin(source="c4", dataset=C4_DATASET, file=C4_SHARDS["train"], documents=chosen, offsets=offsets)
    return torch.tensor(rows), origin
