"""Fine-tune with an ordinary Trainer, from a family's densest rung up to its sparsest, keeping the zeros.

python examples/fine_tune.py FAMILY TEXT_FILE FOLDER [UPDATES]
"""

import sys
from pathlib import Path

import torch
from transformers import Trainer, TrainingArguments

from hf_ladder import LadderCallback, load_ladder

family, text_file, folder, *rest = sys.argv[1:]
updates = int(rest[0]) if rest else 200
if Path(folder).exists():
    sys.exit(f"{folder} exists: choose a new folder.")

# Trainer updates the weights in their own dtype, and a 16-bit one would round small updates away.
model = load_ladder(family, dtype=torch.float32)
ids = torch.tensor(model.ladder.tokenizer(Path(text_file).read_text(encoding="utf-8-sig"))["input_ids"])
length = min(256, model.config.max_position_embeddings)
sequences = [{"input_ids": sequence, "labels": sequence} for sequence in ids.unfold(0, length, length)]

rungs = model.ladder.sparsities
schedule = {number * updates // len(rungs): rung for number, rung in enumerate(rungs)}
args = TrainingArguments(folder, max_steps=updates, per_device_train_batch_size=2)
Trainer(model, args, train_dataset=sequences, callbacks=[LadderCallback(schedule)]).train()

# The other rungs were fitted to the weights before training, so the trained one becomes a family of its own.
model.ladder.adopt_weights()
model.ladder.save_pretrained(folder)
print(model.ladder)
