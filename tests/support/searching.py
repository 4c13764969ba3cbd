"""A search as it stands before its first step."""

import torch

from hf_ladder import LadderPruningConfig
from hf_ladder.data.rows import Rows
from hf_ladder.models.targets import find_targets
from hf_ladder.pruning.prepare import prepare_search
from hf_ladder.calibration.text import RunRows
from hf_ladder.utils.tensor_store import Workspace


def start_search(model, rows, **settings):
    config = LadderPruningConfig(precision="full", **settings)
    workspace = Workspace(None, {target.name: target.device for target in find_targets(model)})
    with torch.no_grad():
        model.requires_grad_(False)
        return prepare_search(
            model, None, find_targets(model), RunRows({"given": Rows.plain(rows)}, {}, {}, {}), config, workspace
        )
