"""A tokenizer with a token for each byte, so that the sequences made of some records can be read back as text."""

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from hf_ladder import LadderError
from hf_ladder.data.given import read_sequences

#: Prints each message under its role, and knows nothing of thoughts or tools.
PLAIN = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def spelling_tokenizer(template=PLAIN):
    symbols = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = template
    return tokenizer


def read_back(record, template=PLAIN, **options):
    """A sequence that is filled with copies of the record or, if that awaits an answer, its prompt."""
    tokenizer = spelling_tokenizer(template)
    given = read_sequences([record] * 200, tokenizer, 1, 400, 0, **options)
    return tokenizer.decode(given.sequences.ids[0] if len(given.sequences) else given.prompts[0])


def refusal(record, template=PLAIN, **options):
    with pytest.raises(LadderError) as caught:
        read_back(record, template, **options)
    return str(caught.value)
