"""Make a quantized rung for each of some sizes, then load the best that fits the last and write a few words.

python examples/sizes.py [MODEL] [FOLDER] [SIZE ...]
"""

import sys

import torch
from transformers import AutoModelForCausalLM

from hf_ladder import LadderPruningConfig, apply_ladder, load_ladder

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
folder = sys.argv[2] if len(sys.argv) > 2 else "small"
sizes = sys.argv[3:] or ["3.5bpw", "50MB"]

model = AutoModelForCausalLM.from_pretrained(name, device_map="cuda" if torch.cuda.is_available() else "cpu")
apply_ladder(model, LadderPruningConfig(sizes=sizes))
model.ladder.save_pretrained(folder)
print(model.ladder)

model = load_ladder(folder, max_size=sizes[-1], runtime="sparse")
tokenizer = model.ladder.tokenizer
prompt = tokenizer("The old bridge", return_tensors="pt")
print(f"{model.ladder.size():,} bytes:", tokenizer.decode(model.generate(**prompt, max_new_tokens=16)[0]))
