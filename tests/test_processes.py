"""Real launches of two processes on the CPU."""

import os
import re
import socket
import subprocess
import sys

import pytest

from hf_ladder import load_ladder


def launch(root, *command):
    settings = {
        "ACCELERATE_USE_CPU": "1",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(root),
        "HF_LADDER_TEST_DEVICE": "cpu",
    }
    result = subprocess.run(
        [sys.executable, "-m", *map(str, command)],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert result.returncode == 0, result.stderr[-6000:]
    return result.stdout


def torchrun(root, *command):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = ["--nproc_per_node", 2, "--master_addr", "127.0.0.1", "--master_port", port]
    return launch(root, "torch.distributed.run", *options, "-m", *command)


@pytest.mark.slow
def test_pruning_ddp_and_fsdp(request, tmp_path):
    output = torchrun(request.config.rootpath, "tests.two_processes", tmp_path)
    assert len(re.findall(r"passed \w+ in [01]", output)) == 20


@pytest.mark.slow
def test_the_commands_under_both_launchers(request, workspace):
    root = request.config.rootpath
    output = torchrun(
        root, "hf_ladder", *"prune base --output family --sparsities 0.5 --num-samples 4 --device cpu".split()
    )
    assert output.count("Saved the family") == 1
    assert load_ladder("family").ladder.report["runs"][0]["processes"] == 2
    config = ["--config_file", root / "examples/accelerate/cpu.yaml"]
    distill = "distill family --output out --max-steps 2 --seq-len 12".split()
    launch(root, "accelerate.commands.launch", *config, "-m", "hf_ladder", *distill)
    assert load_ladder("out").ladder.report["distillations"][0]["updates"] == 2
