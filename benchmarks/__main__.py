"""Run the benchmark, and write results.json, results.md and results.png."""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path

from .jobs import LLM_COMPRESSOR, RELEASE, SUITES, Job
from .protocol import SYMBOLS_FILE
from .results import write_results


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--data", required=True, type=Path, help="the folder with c4/, ptb/ and wikitext2/")
    parser.add_argument("--output", required=True, type=Path, help="finished jobs found here are not run again")
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--methods", nargs="+", help="run only these rows of the tables")
    parser.add_argument("--llm-compressor", metavar="PYTHON", help="the Python of a venv with llmcompressor 0.13.0")
    parser.add_argument("--release", type=Path, metavar="DIR", help=f"a folder with hf_ladder {RELEASE} installed")
    parser.add_argument("--split", choices=("test", "valid"), default="test", help="tune on valid only")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=1, help="jobs to run at once")
    parser.add_argument("--threads", type=int, default=1, help="threads for each job")
    args = parser.parse_args()
    for name in ("c4/train.jsonl", "domains/chat-test.jsonl", SYMBOLS_FILE):
        if not (args.data / name).is_file():
            parser.error(f"{args.data} has no {name}; docs/benchmarks.md lists the files")

    conditions = {"split": args.split, "seed": args.seed, "threads": args.threads}
    folder = args.output / "jobs" / "-".join(f"{key}-{value}" for key, value in conditions.items())
    folder.mkdir(parents=True, exist_ok=True)
    jobs = {job.name: job for suite in args.suites for job in SUITES[suite]}
    wanted = [job for job in jobs.values() if job.method in (args.methods or [job.method])]
    if not args.llm_compressor and any(job.method.startswith(LLM_COMPRESSOR) for job in wanted):
        print("Leaving out llm-compressor: --llm-compressor is not given.")
        wanted = [job for job in wanted if not job.method.startswith(LLM_COMPRESSOR)]
    if not args.release and any(job.method.startswith(RELEASE) for job in wanted):
        print(f"Leaving out {RELEASE}: --release is not given.")
        wanted = [job for job in wanted if not job.method.startswith(RELEASE)]
    with ThreadPoolExecutor(args.workers) as pool:
        succeeded = list(pool.map(lambda job: run(replace(job, seed=args.seed), folder, args), wanted))
    print(write_results(folder, args.output, conditions))
    sys.exit(not all(succeeded))


def run(job: Job, folder: Path, args: argparse.Namespace) -> bool:
    result, log = folder.absolute() / f"{job.name}.json", folder / f"{job.name}.log"
    if result.exists():
        return True
    is_theirs = job.method.startswith(LLM_COMPRESSOR)
    python, module = (args.llm_compressor, "run_llm_compressor") if is_theirs else (sys.executable, "run_ladder")
    request = {"job": asdict(job), "data": str(args.data.absolute()), "split": args.split, "output": str(result)}
    root = Path(__file__).parents[1]
    search_path = [args.release.absolute(), root] if job.method.startswith(RELEASE) else [root]
    with log.open("w") as output:
        failed = subprocess.run(
            [python, "-P", "-m", f"benchmarks.{module}"],
            input=json.dumps(request).encode(),
            stdout=output,
            stderr=output,
            env=os.environ
            | {"OMP_NUM_THREADS": str(args.threads), "PYTHONPATH": os.pathsep.join(map(str, search_path))},
        ).returncode
    print(f"{job.name}: {f'failed, see {log}' if failed else 'done'}", flush=True)
    return not failed


if __name__ == "__main__":
    main()
