"""The entries of a family's report. They hold no calibration text and no local path."""

import platform
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel

from hf_ladder import __version__
from hf_ladder.config import LadderPruningConfig
from hf_ladder.data.calibration import public_name
from hf_ladder.models.origin import describe_origin
from hf_ladder.models.targets import Target
from hf_ladder.pruning.allocation import SearchState
from hf_ladder.runtime.size import held_bytes, rung_bytes


def model_entry(
    model: PreTrainedModel,
    targets: Sequence[Target],
    dense_model: PreTrainedModel | None,
    earlier: dict[str, Any] | None,
) -> dict[str, Any]:
    return {
        "origin": earlier["origin"] if earlier else describe_origin(dense_model or model),
        "name": earlier["name"] if earlier else public_name(model.config.name_or_path),
        "class": type(model).__name__,
        "dtype": _short(model.dtype),
        "parameters": model.num_parameters(),
        "target_weights": sum(target.size for target in targets),
        "bytes": held_bytes(model),
    }


def rung_entry(state: SearchState, sparsity: float, loss: float, dense_bytes: int, kl_from: str) -> dict[str, Any]:
    return {
        "sparsity": sparsity,
        "masked": state.masked,
        "bytes": rung_bytes(dense_bytes, state.targets, state.mask),
        "calibration_loss": loss,
        "held_out_kl": state.held_out_divergences(),
        "kl_from": kl_from,
        "matrices": {target.name: 1 - state.survivors(target) / target.size for target in state.targets},
    }


def run_entry(
    requested: LadderPruningConfig,
    state: SearchState,
    calibration: dict[str, Any],
    start: dict[str, Any],
    has_dense_model: bool,
    seconds: float,
) -> dict[str, Any]:
    device, ledger = state.runner.rows.device, state.ledger
    source = {"calibration": calibration["source"]}
    own_dtype = state.runner.model.dtype
    return {
        "requested": requested.to_dict() | source,
        "settings": state.config.to_dict() | source,
        "versions": {
            "hf_ladder": __version__,
            "transformers": transformers.__version__,
            "torch": str(torch.__version__),
            "python": platform.python_version(),
        },
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "processes": state.runner.ranks.count,
        "products": {
            "forward": _short(state.precision.forward or own_dtype),
            "backward": _short(state.precision.backward or own_dtype),
        },
        "seconds": round(seconds, 1),
        "calibration": calibration,
        "reference": "dense_model" if has_dense_model else "input model",
        "start": start,
        "steps": ledger.steps,
        "repairs": ledger.repairs,
        "extra_damping": ledger.extra_damping,
    }


def _short(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
