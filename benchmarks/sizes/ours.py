"""hf_ladder's rungs for given sizes, and its rounding of the dense model, which shows what sparsity adds."""

import json
from collections.abc import Iterator
from pathlib import Path

from hf_ladder import LadderPruningConfig, apply_ladder, load_ladder, quantize_ladder

from .. import protocol
from .trial import Row, Trial


def sized_family(trial: Trial, sizes: list[str]) -> Iterator[Row]:
    """A family that is already in the folder is only scored."""
    family = trial.folder / "-".join([trial.short_name, *sizes])
    cost_file = family.with_name(f"{family.name}.cost")
    if not cost_file.exists():
        model, cost = trial.dense_model("auto"), {"rungs": len(sizes)}
        with protocol.cost(cost):
            apply_ladder(model, LadderPruningConfig(sizes=sizes), trial.calibration_rows, trial.tokenizer)
        model.ladder.save_pretrained(family, overwrite=True)
        cost_file.write_text(json.dumps(cost))
        del model
    cost = json.loads(cost_file.read_text())
    for rung in json.loads((family / "ladder_report.json").read_text())["rungs"]:
        yield {"setting": rung["rung"], **cost, **_measure(trial, family, rung["rung"])}


def rounded_dense_model(trial: Trial, widths: list[str]) -> Iterator[Row]:
    for bits in widths:
        model, cost = trial.dense_model("auto"), {}
        as_it_is = LadderPruningConfig(sparsities=[0], allocation="uniform", backend="magnitude")
        apply_ladder(model, as_it_is, trial.calibration_rows[:1], trial.tokenizer)
        with protocol.cost(cost):
            quantize_ladder(model, float(bits), trial.calibration_rows, trial.tokenizer)
        family = trial.folder / f"{trial.short_name}-{bits}-bits"
        model.ladder.save_pretrained(family, overwrite=True)
        del model
        yield {"setting": f"{bits} bits", **cost, **_measure(trial, family, 0)}


def _measure(trial: Trial, family: Path, rung: float | str) -> Row:
    """The bits are counted on the loaded runtime, and not taken from the family's report."""
    held = load_ladder(family, rung, runtime="sparse")
    masks = held.ladder.masks()
    layers = tuple(name.removesuffix("weight") for name in masks)
    buffers = [buffer for name, buffer in held.named_buffers() if name.startswith(layers)]
    bits = 8 * sum(buffer.nbytes for buffer in buffers) / sum(mask.numel() for mask in masks.values())
    model = load_ladder(family, rung, dtype="float32")
    row = {"sparsity": held.ladder.sparsity, "bits": bits, "bytes": held.ladder.size(), **trial.scores(model)}
    # The other tools leave the embeddings and the head as they are.
    dense = trial.dense_model()
    model.get_input_embeddings().weight.data.copy_(dense.get_input_embeddings().weight)
    model.get_output_embeddings().weight.data.copy_(dense.get_output_embeddings().weight)
    return row | {"losses_with_dense_ends": trial.losses(model)}
