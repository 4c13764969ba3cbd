"""Remake the cards in model_cards/, from a family of each benchmark model."""

import argparse
import random
import shutil
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_ladder import LadderPruningConfig, apply_ladder, evaluate_ladder, load_ladder

from . import protocol
from .jobs import OTHER_MODELS, PYTHIA

RUNGS = {PYTHIA: (0.5, 0.7, 0.8, 0.9), OTHER_MODELS[0]: (0.5, 0.7, 0.8), OTHER_MODELS[1]: (0.5, 0.7, 0.8, 0.9)}


def shuffled_tasks(source: Path, folder: Path) -> Path:
    """lm-eval's limit takes a file's first rows, and HellaSwag's are sorted by their origin."""
    folder.mkdir(exist_ok=True)
    for path in source.glob("*.jsonl"):
        rows = path.read_bytes().splitlines()
        (folder / path.name).write_bytes(b"\n".join(random.Random(0).sample(rows, len(rows))))
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cards", description=__doc__)
    parser.add_argument("--data", required=True, type=Path)
    parser.add_argument("--families", required=True, type=Path, help="a family found here, as NAME-ladder, is used")
    parser.add_argument("--output", type=Path, default=Path("model_cards"))
    parser.add_argument("--models", nargs="+", choices=RUNGS, default=list(RUNGS))
    parser.add_argument("--limit", type=int, default=100, help="examples of each task")
    args = parser.parse_args()
    for name in args.models:
        folder = args.families / f"{Path(name).name}-ladder"
        if not folder.exists():
            tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name)
            rows = protocol.calibration_rows(args.data, tokenizer, 32, 0)
            apply_ladder(model, LadderPruningConfig(sparsities=RUNGS[name]), rows, tokenizer).ladder.save_pretrained(
                folder
            )
        model = load_ladder(folder)
        scored = model.ladder.report["evaluation"]
        if not scored["losses"]:
            evaluate_ladder(model, protocol.evaluation_rows(args.data, model.ladder.tokenizer, "test"))
        if name == PYTHIA and not scored["tasks"]:
            tasks = shuffled_tasks(args.data / "tasks", args.families / "tasks")
            evaluate_ladder(model, tasks="paper", task_data=tasks, limit=args.limit, sparsities=[0.5, 0.7])
        model.ladder.save_pretrained(folder, overwrite=True)
        shutil.copytree(folder / "ladder-plots", args.output / folder.name / "ladder-plots", dirs_exist_ok=True)
        shutil.copy(folder / "README.md", args.output / folder.name)


if __name__ == "__main__":
    main()
