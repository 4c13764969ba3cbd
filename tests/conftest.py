import gc
import time
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
import transformers
from huggingface_hub import constants
from huggingface_hub.utils import _cache_assets, _http

from hf_ladder.data.self_written import author
from hf_ladder.publishing import card
from tests.support.stand_in_hub import TOKEN, Hub
from tests.support.tiny import make_model, make_texts, make_tokenizer, run

transformers.logging.disable_progress_bar()
# Tiny tensors gain nothing from threads, and lose much when the cores are shared.
torch.set_num_threads(1)


def pytest_collection_finish():
    """Trainer collects garbage in every run, and going through all that the imports made takes half a second."""
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(scope="session")
def tokenizer():
    return make_tokenizer()


@pytest.fixture(autouse=True)
def cards_without_plots(request, monkeypatch):
    """Drawing takes far longer than all the rest of a tiny family's save."""
    if "plots" not in request.keywords:
        monkeypatch.setattr(card, "write_plots", lambda *args: [])


@pytest.fixture(autouse=True)
def short_held_out_samples(monkeypatch):
    """Writing them whole, a token at a time, would be a third of a tiny model's run."""
    monkeypatch.setattr(author, "_HELD_OUT_LENGTHS", (12, *author._HELD_OUT_LENGTHS))


@pytest.fixture
def workspace(tokenizer, tmp_path, monkeypatch):
    """A working folder with a checkpoint, `base`, and `text.txt`."""
    monkeypatch.chdir(tmp_path)
    make_model("qwen3", torch.bfloat16).save_pretrained("base")
    tokenizer.save_pretrained("base")
    (tmp_path / "text.txt").write_text("\n".join(make_texts()))
    return tmp_path


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Points the real client at a stand-in, with an empty cache."""
    server = Hub()
    # First, since that client is made on first use, and would keep the stand-in's address for later tests.
    monkeypatch.setattr(transformers.utils.hub.hf_api(), "endpoint", server.url)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(_cache_assets, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
    monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None}))
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def saved_family(workspace):
    assert run("prune base --output family --sparsities 0.3 0.6 --allocation uniform --num-samples 4") == 0
    Path("other").mkdir()
    Path("other/text.txt").write_text("\n".join(make_texts(seed=1)))
    return Path("family")
