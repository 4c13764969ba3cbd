"""Measure one method on one model, and write sizes.json, sizes.md and sizes.png with all that is in the folder."""

import argparse
import importlib
import json
from pathlib import Path

from transformers import AutoTokenizer

from .. import protocol
from ..jobs import SMOLLM2
from .report import write_report
from .trial import Trial

#: Each is imported only when it runs, since llm-compressor needs an environment of its own.
METHODS = {
    "ladder": ("ours", "sized_family", ["3.44bpw", "2.62bpw", "2.06bpw", "1.75bpw"]),
    "unpruned": ("ours", "rounded_dense_model", ["2", "2.55"]),
    "ggml": ("ggml", "quantize", ["Q4_K", "Q3_K", "Q2_K", "IQ2_XXS", "IQ1_M"]),
    "gptq": ("gptq", "quantize", ["3/64", "2/32"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sizes", description=__doc__)
    parser.add_argument("method", choices=METHODS)
    parser.add_argument("settings", nargs="*", help="sizes, bits, ggml's types, or GPTQ's bits/group")
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--data", required=True, type=Path)
    parser.add_argument("--output", required=True, type=Path)
    parser.add_argument("--split", choices=("test", "valid"), default="test", help="tune on valid only")
    parser.add_argument("--kinds", action="store_true", help="also measure the KL on each kind of text")
    parser.add_argument("--libggml", type=Path, help="llama.cpp's libggml-base")
    args = parser.parse_args()
    if args.method == "ggml" and not args.libggml:
        parser.error("ggml needs --libggml")
    module, function, usual_settings = METHODS[args.method]
    folder = args.output / f"sizes-{args.split}"
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    rows = protocol.calibration_rows(args.data, tokenizer, 32, seed=0)
    trial = Trial(args.model, tokenizer, rows, args.data, args.split, args.kinds, folder, args.libggml)

    def keep(method: str, row: dict) -> None:
        name = f"{trial.short_name}-{method}-{row['setting']}".replace("/", "-")
        (folder / f"{name}.json").write_text(json.dumps({"model": args.model, "method": method, **row}))

    if not any(folder.glob(f"{trial.short_name}-dense-*.json")):
        keep("dense", {"setting": "", "bits": 16, "losses": trial.losses(trial.dense_model())})
    measure = getattr(importlib.import_module(f".{module}", __package__), function)
    for row in measure(trial, args.settings or usual_settings):
        keep(args.method, row)
    print(write_report(folder, args.output))


if __name__ == "__main__":
    main()
