import pytest
import torch
import transformers

from .tiny import make_tokenizer

transformers.logging.disable_progress_bar()
# Tiny tensors gain nothing from threads, and lose much when the cores are shared.
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def tokenizer():
    return make_tokenizer()
