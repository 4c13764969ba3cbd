"""What a family's report says of the model and of a pruning run. It holds no calibration text and no local path."""

import platform
from typing import cast

import torch
import transformers

from hf_ladder.family.entries import ModelEntry, RepairEntry, Report, RunEntry, SettingsEntry, StartEntry
from hf_ladder.family.report import new_report
from hf_ladder.models.origin import describe_origin
from hf_ladder.pipeline.plan import Plan
from hf_ladder.pruning.pruning import Pruning
from hf_ladder.repair import most_passes
from hf_ladder.utils.hub_source import public_name
from hf_ladder.utils.rounding import dtype_name
from hf_ladder.utils.version import __version__


def first_report(plan: Plan, earlier: Report | None) -> Report:
    """Describe what is known before the run: the model, and the `earlier` rungs that it goes on from."""
    model = plan.model
    entry: ModelEntry = {
        "origin": earlier["model"]["origin"] if earlier else describe_origin(model, plan.dense_model),
        "name": earlier["model"]["name"] if earlier else public_name(model.config.name_or_path),
        "class": type(model).__name__,
        "dtype": dtype_name(model.dtype),
        "parameters": model.num_parameters(),
        "target_weights": plan.layout.target_weights,
        "bytes": plan.layout.dense_bytes,
    }
    return {**earlier, "model": entry} if earlier else new_report(entry)


def run_entry(plan: Plan, pruning: Pruning, start: StartEntry, repairs: list[RepairEntry], seconds: float) -> RunEntry:
    calibration, runner = pruning.calibration, pruning.calibration.runner
    text, device = calibration.text.entry, runner.ids.device
    asked = plan.config.to_dict() | {"calibration": text["source"]}
    chosen = {
        "num_samples": calibration.count,
        "seq_len": calibration.length,
        "seeded_rows": len(runner.ids) - calibration.count,
        "batch_size": runner.batch_size,
        "step_fraction": plan.config.stride,
        "repair_passes": most_passes(plan.config, plan.backend, calibration.count),
    }
    return {
        "requested": asked,
        "settings": cast(SettingsEntry, asked | chosen),
        "versions": {
            "hf_ladder": __version__,
            "transformers": transformers.__version__,
            "torch": str(torch.__version__),
            "python": platform.python_version(),
        },
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "processes": plan.ranks.count,
        "products": {
            "forward": dtype_name(calibration.precision.forward or plan.model.dtype),
            "backward": dtype_name(calibration.precision.backward or plan.model.dtype),
        },
        "seconds": seconds,
        "calibration": text,
        "reference": "dense_model" if plan.dense_model else "input model",
        "start": start,
        "steps": pruning.steps,
        "repairs": repairs,
        "extra_damping": pruning.curvature.extra_damping,
    }
