"""The first stage of a run, for tests of the stages after it."""

import torch

from hf_ladder import LadderPruningConfig
from hf_ladder.calibration.calibration import Calibration
from hf_ladder.calibration.text import RunText
from hf_ladder.data.sequences import Sequences
from hf_ladder.models.targets import find_targets
from hf_ladder.utils.tensor_store import Workspace


def calibrated(model, ids, **settings):
    config, targets = LadderPruningConfig(precision="full", **settings), find_targets(model)
    workspace = Workspace(None, {target.name: target.device for target in targets})
    with torch.no_grad():
        model.requires_grad_(False)
        return Calibration(
            model, targets, None, RunText({"given": Sequences.plain(ids)}, {}, {}, {}), config, workspace
        )
