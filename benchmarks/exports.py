"""Whether other tools read an exported rung: an older transformers, and llama.cpp's converter."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file

from hf_ladder import load_ladder

TEXT = "The ferry leaves the harbour at seven, and by then most of the shops along the quay have opened. " * 4
#: Runs under the other transformers, which may not import hf_ladder.
READER = """
import sys, torch, transformers
from safetensors.torch import save_file
folder, text, output = sys.argv[1:]
ids = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids
model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
save_file({"ids": ids, "logits": model(ids).logits.detach()}, output)
print(transformers.__version__)
"""


def in_older_transformers(family: Path, export: Path, packages: Path) -> str:
    output = export.with_name("read.safetensors")
    command = [sys.executable, "-c", READER, str(export), TEXT, str(output)]
    version = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(packages)}, text=True).strip()
    theirs, model = load_file(output), load_ladder(family, dtype="float32")
    ids = model.ladder.tokenizer(TEXT, return_tensors="pt").input_ids
    if not torch.equal(ids, theirs["ids"]):
        return f"transformers {version} gives OTHER TOKENS"
    difference = (model(ids).logits - theirs["logits"]).abs().max()
    return f"transformers {version} gives the same tokens, and logits within {difference:.1g}"


def as_gguf(export: Path, llama_cpp: Path, packages: Path) -> str:
    """The converter is written for the older transformers too."""
    output = export.with_name("model.gguf")
    command = [sys.executable, str(llama_cpp / "convert_hf_to_gguf.py"), str(export), "--outfile", str(output)]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(packages)}, capture_output=True, text=True)
    if done.returncode:
        return f"llama.cpp's converter FAILS: {done.stderr.splitlines()[-1]}"
    return f"llama.cpp's converter writes {output.stat().st_size / 1e6:.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.exports", description=__doc__)
    parser.add_argument("families", nargs="+", type=Path)
    parser.add_argument(
        "--transformers", required=True, type=Path, metavar="DIR", help="where an older one is installed"
    )
    parser.add_argument("--llama-cpp", required=True, type=Path, metavar="DIR", help="its source")
    args = parser.parse_args()
    for family in args.families:
        with tempfile.TemporaryDirectory() as folder:
            export = Path(folder, "export")
            load_ladder(family).ladder.export(export)
            print(
                family.name,
                in_older_transformers(family, export, args.transformers),
                as_gguf(export, args.llama_cpp, args.transformers),
                sep="\n  ",
            )


if __name__ == "__main__":
    main()
