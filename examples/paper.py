"""The paper's main experiment: LADDER, OWL, DSA and LSA on five models, scored before and after distillation.

python examples/paper.py FOLDER

Exact search is slow, so this is a long job even on a GPU. Finished steps are found in FOLDER and not repeated.
The options shrink it.
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import hf_ladder
from hf_ladder import LadderDistillationArguments, LadderDistiller, LadderPruner, LadderPruningConfig

MODELS = ["facebook/opt-125m", "facebook/opt-350m", "facebook/opt-1.3b", "Qwen/Qwen3-0.6B", "meta-llama/Llama-3.2-1B"]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--models", nargs="+", default=MODELS)
parser.add_argument("--methods", nargs="+", default=["ladder", "owl", "dsa", "lsa"])
parser.add_argument("--sparsities", nargs="+", type=float, default=LadderPruningConfig.paper().sparsities)
parser.add_argument("--calibration", default="c4")
parser.add_argument("--num-samples", type=int, default=128)
parser.add_argument("--seq-len", type=int, default=2048)
parser.add_argument("--corpora", nargs="+", default=["wikitext2", "ptb", "c4"])
parser.add_argument("--tasks", nargs="*", default=["paper"])
args = parser.parse_args()
size = {"num_samples": args.num_samples, "seq_len": args.seq_len}


def pruned(name, method, sparsities, folder):
    if not (folder / "ladder.json").exists():
        step = 0.1 if "Llama" in name else 0.2
        config = LadderPruningConfig.paper(
            allocation=method, sparsities=sparsities, step_fraction=step, calibration=args.calibration, **size
        )
        model = AutoModelForCausalLM.from_pretrained(name, device_map=DEVICE)
        LadderPruner(config, checkpoint_dir=f"{folder}.checkpoint").prune(model).ladder.save_pretrained(folder)
    return hf_ladder.load_ladder(folder)


def score(models, name, path):
    if path.exists():
        return
    rows = {"losses": [], "tasks": []}
    for model in models:
        dense = model is models[0] and name
        results = hf_ladder.evaluate_ladder(
            model.to(DEVICE),
            args.corpora,
            tasks=args.tasks,
            seq_len=args.seq_len,
            paper_windows=True,
            dense_model=dense,
        )
        model.cpu()
        rows = {kind: rows[kind] + found for kind, found in results.to_dict().items()}
    path.write_text(json.dumps(rows, indent=1))
    print(f"{path}\n{hf_ladder.Evaluation(**rows)}\n")


for name in args.models:
    for method in args.methods:
        folder = args.folder / Path(name).name / method
        if (folder / "after.json").exists():
            continue
        # The baselines start each sparsity from the dense model, so each is a family of one rung.
        runs = [args.sparsities] if method == "ladder" else [[sparsity] for sparsity in args.sparsities]
        models = [pruned(name, method, rungs, folder / f"pruned-to-{rungs[-1]}") for rungs in runs]
        score(models, name, folder / "before.json")

        # The same source, size and seed give the sequences that calibrated the pruning.
        output = str(folder / "distilled")
        recipe = LadderDistillationArguments.paper(output, data=args.calibration, overwrite=True, **size)
        distiller = LadderDistiller(models, name, recipe)
        distiller.train(resume_from_checkpoint=True)
        distiller.save_model()
        score(models, name, folder / "after.json")
