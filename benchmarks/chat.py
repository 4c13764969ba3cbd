"""Whether a chat model's rungs still end their turns, beside what their held-out KL says of them."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from hf_ladder import LadderDistillationArguments, LadderDistiller, evaluate_ladder, load_ladder
from hf_ladder.family import worth

from . import protocol
from .results import markdown_table

PROMPTS = 50


def distilled(family: Path, folder: Path, **settings: Any) -> Path:
    """By default on the text that the teacher writes."""
    if not (folder / "ladder.json").exists():
        cost: dict[str, Any] = {}
        with tempfile.TemporaryDirectory() as scratch, protocol.cost(cost):
            model = load_ladder(family)
            LadderDistiller(model, args=LadderDistillationArguments(scratch, save_strategy="no", **settings)).train()
        model.ladder.save_pretrained(folder)
        print(f"{folder.name}: {cost}")
    return folder


def measure(family: Path, chats: Path) -> list[dict[str, Any]]:
    model = load_ladder(family, dtype="float32")
    results = evaluate_ladder(model, chats, generate=True, max_windows=PROMPTS)
    rungs = {rung["sparsity"]: rung for rung in model.ladder.report["rungs"]}
    rows = []
    for losses, answers in zip(results.losses, results.generations, strict=True):
        rung = rungs.get(losses["sparsity"], {})
        rows.append(answers | {"kl": losses["kl"], "held_out_kl": worth.mean_kl(rung), "verdict": worth.verdict(rung)})
    return rows


def table(results: dict[str, list[dict[str, Any]]]) -> str:
    lines = [["family", "rung", "held-out KL", "verdict", "KL on the answers", "end", "of dense's", "loop"]]
    for name, (dense, *rungs) in results.items():
        for row in [dense, *rungs] if len(lines) == 1 else rungs:
            held_out = "" if row["held_out_kl"] is None else f"{row['held_out_kl']:.2f}"
            shares = [f"{share:.0%}" for share in (row["ended"], row["ended"] / dense["ended"], row["looped"])]
            label = [name, f"{row['sparsity']:.0%}"] if row["sparsity"] else ["dense", ""]
            lines.append([*label, held_out, row["verdict"] or "", f"{row['kl']:.3f}", *shares])
    return f"# Greedy answers to {PROMPTS} prompts\n\n{markdown_table(lines)}\n"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chat", description=__doc__)
    parser.add_argument("name", help="of the table's rows; those that are in the output folder already are kept")
    parser.add_argument("family", type=Path)
    parser.add_argument("--data", required=True, type=Path)
    parser.add_argument("--output", required=True, type=Path)
    parser.add_argument("--split", choices=("test", "valid"), default="test", help="tune on valid only")
    parser.add_argument("--distill", nargs="?", const={}, type=json.loads, metavar="JSON", help="with these settings")
    args = parser.parse_args()
    folder = args.output / f"chat-{args.split}"
    folder.mkdir(parents=True, exist_ok=True)
    family = args.family if args.distill is None else distilled(args.family, folder / args.name, **args.distill)
    rows = measure(family, args.data / f"domains/chat-{args.split}.jsonl")
    (folder / f"{args.name}.json").write_text(json.dumps(rows, indent=1) + "\n")
    text = table({path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))})
    (args.output / "chat.md").write_text(text)
    print(text)


if __name__ == "__main__":
    main()
