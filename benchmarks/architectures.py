"""Take a tiny model of every causal-LM type through all that hf_ladder does, and write the table of outcomes."""

import argparse
import copy
import logging
import math
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from hf_ladder import (
    LadderDistillationArguments,
    LadderDistiller,
    LadderError,
    LadderPruner,
    LadderPruningConfig,
    apply_ladder,
    load_ladder,
)
from hf_ladder.publishing import card

from .tiny_models import VOCABULARY, tiny_model

WORKS, REFUSED, FAILS, NOT_BUILT = "works", "refused", "FAILS", "not built"
ROWS = torch.randint(3, VOCABULARY, (6, 16), generator=torch.Generator().manual_seed(0))
#: For each weight of a sized rung. The scales and masks of such tiny matrices take up to five.
BITS = 6


@torch.no_grad()
def logits(model: Any) -> torch.Tensor:
    return model.eval()(input_ids=ROWS[:2].to(model.device), use_cache=False).logits


def check_counts(model: Any, dense: Any, sparsity: float) -> None:
    masks = model.ladder.masks()
    total = sum(mask.numel() for mask in masks.values())
    assert sum(int((~mask).sum()) for mask in masks.values()) == math.floor(total * sparsity), "wrong count"
    for (name, ours), theirs in zip(model.named_parameters(), dense.parameters(), strict=True):
        assert not ours[~masks[name]].any() if name in masks else torch.equal(ours, theirs), f"{name} is wrong"


def exercise(model: Any, dense: Any, folder: Path) -> str:
    """Everything after pruning. Returns a note for the table."""
    check_counts(model, dense, 0.5)
    expected = logits(model)
    assert expected.isfinite().all()
    model.ladder.save_pretrained(folder / "family")
    loaded = load_ladder(folder / "family", 0.25)
    check_counts(loaded, dense, 0.25)
    loaded.ladder.select(0.5)
    assert torch.equal(logits(loaded), expected), "the loaded family gives other logits"
    loaded.ladder.export(folder / "plain")
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder / "plain")
    # A product can round differently on weights that lie at another address.
    torch.testing.assert_close(logits(plain), expected, rtol=1e-6, atol=1e-7, msg="the export gives other logits")
    sparse = load_ladder(folder / "family", runtime="sparse")
    torch.testing.assert_close(
        logits(sparse), expected, rtol=1e-3, atol=1e-4, msg="the sparse runtime gives other logits"
    )
    share = model.ladder.report["model"]["target_weights"] / model.num_parameters()
    settings = LadderDistillationArguments(
        folder / "run", max_steps=1, learning_rate=1e-2, save_strategy="no", disable_tqdm=True, keep_best=False
    )
    distiller = LadderDistiller(loaded, dense, settings, ROWS)
    distiller.remove_callback(transformers.PrinterCallback)
    distiller.train()
    for name, mask in model.ladder.masks().items():
        assert not loaded.get_parameter(name)[~mask].any(), "distillation revived a weight"
    assert not torch.equal(logits(loaded), expected), "distillation changed nothing"
    return f"{len(model.ladder.masks())} tensors, {share:.0%} of the weights"


def exercise_a_size(dense: Any, folder: Path) -> None:
    """A quantized rung must keep to its size, and run compressed as it does dense."""
    config = LadderPruningConfig(sizes=[f"{BITS}bpw"], seeded_rows=0, repair_passes=0)
    model = apply_ladder(copy.deepcopy(dense), config, ROWS)
    model.ladder.save_pretrained(folder / "sized")
    sparse, report = load_ladder(folder / "sized", runtime="sparse"), model.ladder.report
    held = sum(tensor.nbytes for tensor in (*sparse.parameters(), *sparse.buffers()))
    assert held == model.ladder.size(), "the sized rung takes other bytes than it says"
    assert 8 * report["rungs"][0]["codes"]["target_bytes"] <= BITS * report["model"]["target_weights"], (
        "it is too large"
    )
    got, expected = logits(sparse), logits(model)
    assert (got - expected).norm() < 0.01 * expected.norm(), "the sized rung gives other logits when compressed"


def outcome(model_type: str) -> tuple[str, str]:
    try:
        dense = tiny_model(model_type)
        logits(dense)
    except Exception as error:
        return NOT_BUILT, type(error).__name__
    model = copy.deepcopy(dense)
    steps: list[Any] = []
    remark = ""
    try:
        try:
            config = LadderPruningConfig(sparsities=(0.25, 0.5), step_fraction=0.6, num_samples=4, seq_len=12)
            pruner = LadderPruner(config, callbacks=[steps.append])
            try:
                pruner.prune(model)
            except LadderError as error:
                if "write its own text" not in str(error):
                    raise
                remark = "; needs data, since its generate fails"
                pruner.prune(model, ROWS)
        except LadderError as error:
            if steps:
                raise
            return REFUSED, str(error)
        with tempfile.TemporaryDirectory() as folder:
            exercise_a_size(dense, Path(folder))
            return WORKS, exercise(model, dense, Path(folder)) + remark
    except Exception as error:
        traceback.print_exc(limit=-3)
        return FAILS, " ".join(repr(error).split())[:200]


def table(outcomes: dict[str, tuple[str, str]]) -> str:
    counts = Counter(status for status, _ in outcomes.values())
    built = len(outcomes) - counts[NOT_BUILT]
    lines = [
        "# Model types",
        "",
        f"Written by `python -m benchmarks.architectures --output docs/model-types.md`, on a CPU with transformers "
        f"{transformers.__version__}. [Models](models.md) says what is checked.",
        "",
        f"Of {len(outcomes)} types, {built} build tiny and run. Of those, {counts[WORKS]} work "
        f"({counts[WORKS] / built:.1%}), {counts[REFUSED]} are refused before any work, and {counts[FAILS]} fail.",
        "",
        "| Type | Outcome | Targets in the tiny model, or the reason |",
        "|---|---|---|",
    ]
    return "\n".join(lines + [f"| {name} | {status} | {note} |" for name, (status, note) in outcomes.items()]) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.architectures", description=__doc__)
    parser.add_argument("types", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--output", type=Path, help="a Markdown file for the table")
    args = parser.parse_args()
    card.write_plots = lambda *args: []  # drawing would take most of the time
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    outcomes = {}
    for name in args.types:
        outcomes[name] = outcome(name)
        print(name, *outcomes[name], sep="  ", flush=True)
    if args.output:
        args.output.write_text(table(outcomes))
    raise SystemExit(any(status == FAILS for status, _ in outcomes.values()))


if __name__ == "__main__":
    main()
