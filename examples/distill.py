"""Distil a family from its base model, on as many GPUs as the launcher starts.

accelerate launch --config_file examples/accelerate/ddp.yaml examples/distill.py FAMILY DATA FOLDER [UPDATES]

fsdp2.yaml shards the student instead, and cpu.yaml needs no GPU.
"""

import sys

from hf_ladder import LadderDistillationArguments, LadderDistiller, load_ladder

family, data, folder, *updates = sys.argv[1:]
args = LadderDistillationArguments(folder, max_steps=int(updates[0]) if updates else 640)

model = load_ladder(family)
distiller = LadderDistiller(model, args=args, train_dataset=data)
distiller.train()
distiller.save_model()

if distiller.is_world_process_zero():
    print(model.ladder)
