"""Make tiny families in many ways, and print a digest of each. A change that should move no bit must print the same.

Run it before and after the change, on one machine, and compare the two outputs. It uses only public names.
"""

import argparse
import copy
import hashlib
import logging
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import transformers

from hf_ladder import LadderDistillationArguments, LadderDistiller, LadderPruner, LadderPruningConfig, quantize_ladder

ROWS = torch.randint(3, 67, (16, 16), generator=torch.Generator().manual_seed(0))
_SHAPE = {"vocab_size": 67, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
_REST = {"num_attention_heads": 2, "max_position_embeddings": 32, "initializer_range": 0.15, "pad_token_id": 0}
_EXTRAS: dict[str, dict[str, Any]] = {
    "llama": {},
    "gpt2": {"n_inner": 128},
    "mixtral": {"num_key_value_heads": 1, "num_local_experts": 4},
    "granite": {"logits_scaling": 2.0, "tie_word_embeddings": True},
}


def tiny(kind: str = "llama", dtype: torch.dtype = torch.float32) -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, bos_token_id=1, eos_token_id=2, **_SHAPE, **_REST, **_EXTRAS[kind])
    return transformers.AutoModelForCausalLM.from_config(config).to(dtype).eval()


def pruned(model: Any = None, data: Any = ROWS, dense: Any = None, offload: str | None = None, **settings: Any) -> Any:
    config = LadderPruningConfig(**settings if {"sizes", "sparsities"} & settings.keys() else settings | RUNGS)
    return LadderPruner(config, progress_bar=False, offload=offload).prune(model or tiny(), data, dense_model=dense)


def distilled(model: Any, data: Any = ROWS, **settings: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        args = LadderDistillationArguments(
            folder, max_steps=9, learning_rate=1e-3, save_strategy="no", disable_tqdm=True, keep_best=False, **settings
        )
        distiller = LadderDistiller(model, tiny(model.config.model_type, model.dtype), args, data)
        distiller.remove_callback(transformers.PrinterCallback)
        distiller.train()
    return model


def on_disk(**settings: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        return digest(pruned(offload=folder, **settings))


RUNGS = {"sparsities": (0.3, 0.6, 0.85)}
SIZES = {"sizes": ("3.2bpw", "2.4bpw")}
BASELINE = {"allocation": "uniform", "backend": "magnitude"}
FAMILIES: dict[str, Callable[[], Any]] = {
    "default": pruned,
    "own text": lambda: pruned(data=None, num_samples=8, seq_len=16),
    "bfloat16": lambda: pruned(tiny(dtype=torch.bfloat16)),
    "float16, transposed": lambda: pruned(tiny("gpt2", torch.float16)),
    "experts": lambda: pruned(tiny("mixtral")),
    "head in the model": lambda: pruned(tiny("granite"), sparsities=(0, 0.5)),
    "fast, sparsegpt, perplexity": lambda: pruned(backend="sparsegpt", criterion="perplexity"),
    "fast, magnitude": lambda: pruned(backend="magnitude"),
    "exact": lambda: pruned(search="exact", backend="sparsegpt", step_fraction=0.5, sparsities=(0.2, 0.5)),
    "exact, repaired": lambda: pruned(search="exact", step_fraction=0.5, repair_passes=1, sparsities=(0.2, 0.5)),
    "owl, wanda": lambda: pruned(allocation="owl", backend="wanda"),
    "lsa, admm, experts": lambda: pruned(tiny("mixtral"), allocation="lsa", backend="admm"),
    "dsa, repaired": lambda: pruned(allocation="dsa", repair_passes=1),
    "patterns": lambda: pruned(sparsities=("3:4", "2:4")),
    "going on": lambda: pruned(pruned(sparsities=0.4), dense=tiny(), sparsities=0.7),
    "sizes": lambda: pruned(**SIZES),
    "sizes, transposed, bfloat16": lambda: pruned(tiny("gpt2", torch.bfloat16), **SIZES),
    "sizes, head in the model": lambda: pruned(tiny("granite"), **SIZES),
    "sizes, baseline": lambda: pruned(**SIZES, allocation="uniform", backend="sparsegpt"),
    "sizes, on disk": lambda: on_disk(**SIZES),
    "quantized": lambda: quantize_ladder(pruned(tiny("mixtral"), **BASELINE), 2.5, ROWS, dense_model=tiny("mixtral")),
    "distilled": lambda: distilled(pruned(sparsities=(0.5, 0.7))),
    "distilled, own text": lambda: distilled(pruned(**BASELINE), None, num_samples=24, seq_len=16),
    "distilled, lean": lambda: distilled(pruned(tiny(dtype=torch.bfloat16), **BASELINE), memory="lean"),
    "distilled, shared": lambda: distilled(pruned(tiny("gpt2"), **BASELINE), values="shared"),
    "distilled, shared twice": lambda: distilled(distilled(pruned(**BASELINE), values="shared"), values="shared"),
    "distilled, quantized": lambda: quantize_ladder(distilled(pruned(**BASELINE)), 3, ROWS, dense_model=False),
}


def digest(model: Any) -> str:
    """Of every rung's weights, and then of what the report says that each is worth."""
    weights, scores = hashlib.sha256(), hashlib.sha256()
    for rung in copy.deepcopy(model.ladder.report["rungs"]):
        model.ladder.select(rung["rung"])
        for tensor in model.state_dict().values():
            weights.update(tensor.float().numpy().tobytes())
        scores.update(repr([rung[key] for key in ("bytes", "calibration_loss", "held_out_kl")]).encode())
    return f"{weights.hexdigest()[:16]} {scores.hexdigest()[:8]}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.same_bits", description=__doc__)
    parser.add_argument("families", nargs="*", default=list(FAMILIES))
    names = parser.parse_args().families
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    for name in names:
        made = FAMILIES[name]()
        print(f"{name:32}{made if isinstance(made, str) else digest(made)}", flush=True)


if __name__ == "__main__":
    main()
