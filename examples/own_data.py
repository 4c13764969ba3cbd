"""Prune on your own text: a file, a folder of files or a Hub data set. Run it again to resume.

python examples/own_data.py MODEL DATA FOLDER
"""

import shutil
import sys

import torch
from transformers import AutoModelForCausalLM

from hf_ladder import LadderPruner, LadderPruningConfig, estimate_pruning

name, data, folder = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(name, device_map="cuda" if torch.cuda.is_available() else "cpu")

# Chat messages go through the model's chat template. For a column under another name, set text_column.
config = LadderPruningConfig(sparsities=[0.4, 0.6], calibration=data)
print(estimate_pruning(model, config))

working_files = f"{folder}.checkpoint"
LadderPruner(config, checkpoint_dir=working_files).prune(model)
model.ladder.save_pretrained(folder)
shutil.rmtree(working_files)
print(model.ladder)
