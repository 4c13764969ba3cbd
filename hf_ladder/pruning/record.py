"""The entries of a family's report. They hold no calibration text and no local path."""

import platform
from typing import cast

import torch
import transformers

from hf_ladder.config import LadderPruningConfig
from hf_ladder.family.entries import (
    CodesEntry,
    DataEntry,
    ModelEntry,
    QuantizationEntry,
    Report,
    RunEntry,
    RungEntry,
    SettingsEntry,
    StartEntry,
)
from hf_ladder.family.report import new_report
from hf_ladder.models.origin import describe_origin
from hf_ladder.models.targets import Target
from hf_ladder.pruning.inputs import RunInputs
from hf_ladder.pruning.plan import Plan
from hf_ladder.pruning.quantization.rung import QuantizedRung
from hf_ladder.pruning.state import SearchState
from hf_ladder.rung_names import RungName
from hf_ladder.runtime.size import held_bytes, pruned_bytes, quantized_bytes, rung_bytes
from hf_ladder.sparsity import Pattern
from hf_ladder.utils.hub_source import public_name
from hf_ladder.utils.rounding import dtype_name
from hf_ladder.utils.version import __version__


def first_report(inputs: RunInputs) -> Report:
    """What is known before the run: the model, and the rungs that it goes on from."""
    model, earlier = inputs.model, inputs.start.earlier_report()
    entry: ModelEntry = {
        "origin": earlier["model"]["origin"] if earlier else describe_origin(model, inputs.dense_model),
        "name": earlier["model"]["name"] if earlier else public_name(model.config.name_or_path),
        "class": type(model).__name__,
        "dtype": dtype_name(model.dtype),
        "parameters": model.num_parameters(),
        "target_weights": sum(target.size for target in inputs.targets),
        "bytes": held_bytes(model),
    }
    return {**earlier, "model": entry} if earlier else new_report(entry)


def rung_entry(
    state: SearchState,
    name: RungName,
    sparsity: float,
    loss: float | None,
    rung: QuantizedRung | None,
    dense_bytes: int,
    kl_from: str,
) -> RungEntry:
    if rung is None:
        held, codes = {target: pruned_bytes(target, state.mask(target)) for target in state.targets}, None
    else:
        held, codes = _codes_entry(rung)
    entry: RungEntry = {
        "rung": name,
        "sparsity": sparsity,
        "masked": state.masked,
        "bytes": rung_bytes(dense_bytes, held),
        "calibration_loss": loss,
        "held_out_kl": state.held_out_divergences(),
        "kl_from": kl_from,
        "matrices": {target.name: 1 - state.survivors(target) / target.size for target in state.targets},
    }
    if state.settings.group and sparsity:
        entry["pattern"] = str(Pattern.at(sparsity, state.settings.group))
    if codes:
        entry["codes"] = codes
    return entry


def _codes_entry(rung: QuantizedRung) -> tuple[dict[Target, int], CodesEntry]:
    """With the bytes of each tensor."""
    state, held, widths, exact_weights = rung.state, {}, {}, 0
    for target, codes in rung.tensors():
        held[target], widths[target.name] = quantized_bytes(codes), codes.width
        exact_weights += len(codes.exact_places)
    code_bits = sum(state.survivors(target) * widths[target.name] for target in state.targets)
    entry = CodesEntry(
        bits=code_bits / (state.total - state.masked),
        widths=widths,
        exact_weights=exact_weights,
        target_bytes=sum(held[target] for target in state.targets),
        bytes=sum(held.values()),
    )
    if rung.budget.size:
        entry["fits"] = rung.budget.size
    return held, entry


def quantization_entry(plan: Plan, state: SearchState, calibration: DataEntry, seconds: float) -> QuantizationEntry:
    return QuantizationEntry(
        bits=next(iter(plan.budgets.values())).limit,  # every rung has the same
        seed=state.settings.seed,
        calibration=calibration,
        seconds=round(seconds, 1),
        repairs=state.log.repairs,
    )


def run_entry(
    requested: LadderPruningConfig,
    state: SearchState,
    calibration: DataEntry,
    start: StartEntry,
    has_dense_model: bool,
    seconds: float,
) -> RunEntry:
    device, log = state.runner.rows.device, state.log
    asked = requested.to_dict() | {"calibration": calibration["source"]}
    own_dtype = state.runner.model.dtype
    return {
        "requested": asked,
        "settings": cast(SettingsEntry, asked | state.settings.chosen()),
        "versions": {
            "hf_ladder": __version__,
            "transformers": transformers.__version__,
            "torch": str(torch.__version__),
            "python": platform.python_version(),
        },
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "processes": state.runner.ranks.count,
        "products": {
            "forward": dtype_name(state.precision.forward or own_dtype),
            "backward": dtype_name(state.precision.backward or own_dtype),
        },
        "seconds": round(seconds, 1),
        "calibration": calibration,
        "reference": "dense_model" if has_dense_model else "input model",
        "start": start,
        "steps": log.steps,
        "repairs": log.repairs,
        "extra_damping": log.extra_damping,
    }
