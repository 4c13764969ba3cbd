"""The CPU time and peak memory of each `hf-ladder` command's whole process, on some models.

The runs are short, so that what surrounds the work shows: starting, loading, scoring and saving.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

from .jobs import NINE
from .results import markdown_table

_ROWS = "--data {data}/c4/train.jsonl --num-samples 8 --seeded-rows 0"
_TEXT = "--data {data}/wikitext2/valid.txt --seq-len 256"
#: Later ones read the families that earlier ones write.
COMMANDS = {
    "prune --dry-run": "prune {model} --dry-run",
    "prune, nine rungs by magnitude": f"prune {{model}} {_ROWS} --allocation uniform --backend magnitude "
    f"--sparsities {' '.join(map(str, NINE))} --output nine --overwrite",
    "inspect those": "inspect nine",
    "plot those": "plot nine --output plots",
    "export one of those": "export nine --sparsity 0.5 --output plain --overwrite",
    "push --dry-run": "push nine me/nine --dry-run",
    "eval those, 1,024 tokens": f"eval nine {_TEXT} --max-windows 4",
    "prune, one rung on 2,048 tokens": f"prune {{model}} {_ROWS} --sparsities 0.5 --output one --overwrite",
    "eval that, 40 examples of PIQA": f"eval one {_TEXT} --max-windows 1 --tasks piqa --limit 40 "
    "--task-data {data}/tasks",
    "distill that, 4 updates": f"distill one {_TEXT} --max-steps 4 --output distilled --overwrite",
    "quantize that": f"quantize one {_ROWS} --output quantized --overwrite",
    "bench the quantized rung": "bench quantized",
}


def measure(command: str, model: str, data: Path, folder: Path) -> str:
    words = [word.format(model=model, data=data.absolute()) for word in shlex.split(command)]
    with (folder / "commands.log").open("a") as log:
        process = subprocess.Popen([sys.executable, "-m", "hf_ladder", *words], cwd=folder, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"hf-ladder {shlex.join(words)} failed: see {log.name}.")
    return f"{usage.ru_utime + usage.ru_stime:,.1f} / {usage.ru_maxrss / 1024:,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.commands", description=__doc__)
    parser.add_argument("models", nargs="+", help="Hub ids")
    parser.add_argument("--data", required=True, type=Path)
    parser.add_argument("--output", required=True, type=Path, help="commands that are timed there are not run again")
    args = parser.parse_args()
    columns = {}
    for model in args.models:
        folder = args.output / "commands" / model.rpartition("/")[2]
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / "times.json"
        columns[folder.name] = times = json.loads(path.read_text()) if path.exists() else {}
        for name, command in COMMANDS.items():
            if name not in times:
                times[name] = measure(command, model, args.data, folder)
                path.write_text(json.dumps(times, indent=1))
    lines = [[name, *(times[name] for times in columns.values())] for name in COMMANDS]
    table = markdown_table([["CPU s / peak MB", *columns], *lines])
    (args.output / "commands.md").write_text(table + "\n")
    print(table)


if __name__ == "__main__":
    main()
