"""Score every rung beside the dense model, and put the results in the family's card.

python examples/score.py FAMILY DATA [TASK ...]

DATA is wikitext2, ptb, c4, a file or a Hub data set. A TASK is one of lm-eval's, a YAML file, or paper.
"""

import sys

import torch

from hf_ladder import evaluate_ladder, load_ladder

family, data, *tasks = sys.argv[1:]
model = load_ladder(family, device_map="cuda" if torch.cuda.is_available() else "cpu")
results = evaluate_ladder(model, data, tasks=tasks, max_windows=64, limit=500, batch_size=4)
print(results)

# The sparsest rung whose perplexity is within a quarter of the best.
best = min(row["perplexity"] for row in results.losses)
print("Take sparsity", max(row["sparsity"] for row in results.losses if row["perplexity"] <= 1.25 * best))

model.ladder.save_pretrained(family, overwrite=True)
