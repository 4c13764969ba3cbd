"""Prune a model to three rungs, save the family, and write a few words from each rung.

python examples/quickstart.py [MODEL] [FOLDER]
"""

import sys

import torch
from transformers import AutoModelForCausalLM

from hf_ladder import LadderPruningConfig, apply_ladder, load_ladder

name = sys.argv[1] if len(sys.argv) > 1 else "EleutherAI/pythia-70m"
folder = sys.argv[2] if len(sys.argv) > 2 else "family"

model = AutoModelForCausalLM.from_pretrained(name, device_map="cuda" if torch.cuda.is_available() else "cpu")
apply_ladder(model, LadderPruningConfig.quick(sparsities=[0.3, 0.5, 0.7]))
model.ladder.save_pretrained(folder)
print(model.ladder)

model = load_ladder(folder, dtype=torch.float32)
tokenizer = model.ladder.tokenizer
prompt = tokenizer("The old bridge", return_tensors="pt")
for sparsity in model.ladder.sparsities:
    model.ladder.select(sparsity)
    print(f"{sparsity:.0%}:", tokenizer.decode(model.generate(**prompt, max_new_tokens=16)[0]))
