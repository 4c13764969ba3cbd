import io
import json
import subprocess
import sys
import tempfile

import pytest
import torch
import transformers
from safetensors.torch import load_file

from hf_ladder import LadderPruner, load_ladder
from tests.support.tiny import make_model, run

pytestmark = pytest.mark.usefixtures("workspace")


def python(code):
    return subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout


@pytest.mark.slow
def test_prune_inspect_export(capsys):
    assert run("prune base --output family --sparsities 0.5 70% --calibration text.txt --num-samples 4") == 0
    assert "70%" in capsys.readouterr().out
    assert run("inspect family --matrices") == 0
    shown = capsys.readouterr().out
    assert "4 × 32 tokens from text.txt" in shown
    assert "bfloat16" in shown
    assert "layers.1.mlp.up_proj" in shown
    assert run("export family --sparsity 0.5 --output plain") == 0
    python(
        "import sys, transformers, safetensors.torch\n"
        "model = transformers.AutoModelForCausalLM.from_pretrained('plain')\n"
        "ids = transformers.AutoTokenizer.from_pretrained('plain')('w5 w6', return_tensors='pt').input_ids\n"
        "safetensors.torch.save_file({'logits': model(ids).logits}, 'logits.safetensors')\n"
        "assert 'hf_ladder' not in sys.modules"
    )
    expected = load_ladder("family", 0.5)(torch.tensor([[1, 5, 6]])).logits
    assert torch.equal(load_file("logits.safetensors")["logits"], expected)


@pytest.mark.slow
def test_flags_override_a_preset_and_a_family_goes_on(capsys):
    assert run("prune base --output a --preset quick --sparsities 0.2 0.4 --num-samples 3 --dtype float32") == 0
    again = "--config a/ladder_config.json --from-sparsity 0.2 --dense-model base --sparsities 0.5 --seed 2"
    assert run(f"prune a --output a --overwrite {again}") == 0
    capsys.readouterr()
    assert run("inspect a --json") == 0
    report = json.loads(capsys.readouterr().out)
    assert [rung["sparsity"] for rung in report["rungs"]] == [0.2, 0.5]
    assert report["model"]["dtype"] == "float32"
    first, second = (each["settings"] for each in report["runs"])
    assert first["step_fraction"] == second["step_fraction"] > 0.4
    assert second["seed"] == 2


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("prune base --output out --sparsities 1.5", "[0, 1)"),
        ("prune base --output base", "neither an empty folder nor a family"),
        ("prune base --output text.txt/out", "Cannot write"),
        ("prune base --output out --calibration text.txt --num-samples 500", "Too little"),
        ("prune base --output out --target-modules fc1", "matches no matrix"),
        ("prune base --output out --device tpu", "no device"),
        ("prune base --output out --from-sparsity 0.5", "not a family"),
        ("prune base --output out --offload out/scratch", "outside --output"),
        ("prune . --output out", "has no config.json"),
        ("prune t5 --output out", "not a causal"),
        ("prune classifier --output out", "lacks lm_head"),
        ("inspect .", "has no config.json"),
        ("prune base", "--output DIR"),
        ("export base --sparsity 0.5 --output base", "not an empty folder"),
    ],
)
def test_a_mistake_gives_one_line(command, message, capsys, tmp_path):
    transformers.T5Config().save_pretrained("t5")
    transformers.LlamaForSequenceClassification(make_model().config).save_pretrained("classifier")
    assert run(command) == 1
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert last_line.startswith("hf-ladder: error:")
    assert message in last_line
    assert not (tmp_path / "out").exists()


def test_help_does_not_import_torch(request, monkeypatch):
    monkeypatch.chdir(request.config.rootpath)
    command = [sys.executable, "-X", "importtime", "-m", "hf_ladder", "prune", "--help"]
    result = subprocess.run(command, check=True, capture_output=True, text=True)
    assert "--step-fraction" in result.stdout
    assert "hf_ladder.cli" in result.stderr
    assert "torch" not in result.stderr


@pytest.mark.slow
def test_a_family_serves_as_the_dense_model_only_at_rung_zero(capsys):
    assert run("prune base --output a --sparsities 0 0.2 --num-samples 3") == 0
    assert run("prune a --output b --sparsities 0.3 --num-samples 3 --dense-model a") == 0
    assert run("prune base --output c --sparsities 0.2 --num-samples 3") == 0
    assert run("prune c --output d --sparsities 0.3 --dense-model c") == 1
    assert "dense_model is not dense" in capsys.readouterr().err


def test_a_run_survives_its_folder_being_taken_meanwhile(monkeypatch, tmp_path):
    prune = LadderPruner.prune
    monkeypatch.setattr(LadderPruner, "prune", lambda *a, **k: (prune(*a, **k), (tmp_path / "out/theirs.txt").touch()))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert run("prune base --output out --sparsities 0.2 --num-samples 3") == 1
    assert load_ladder(next(tmp_path.glob("hf-ladder-family-*"))).ladder.sparsities == (0.2,)


def test_generation_settings_that_transformers_will_not_save_are_kept(tmp_path):
    (tmp_path / "base/generation_config.json").write_text('{"do_sample": false, "temperature": 0.6}')
    assert run("prune base --output family --sparsities 0.2 --num-samples 3") == 0
    assert run("export family --sparsity 0.2 --output plain") == 0
    assert transformers.GenerationConfig.from_pretrained("plain").temperature == 0.6


@pytest.mark.slow
@pytest.mark.parametrize("command", ["inspect family", "bench family --new-tokens 2 --repeats 1", "distill --help-all"])
def test_commands_print_in_a_windows_code_page(command, saved_family, monkeypatch):
    monkeypatch.setattr(sys, "stdout", screen := io.TextIOWrapper(io.BytesIO(), "cp437"))
    try:
        status = run(command)
    except SystemExit as stop:
        status = stop.code
    screen.flush()
    assert status == 0
    assert screen.buffer.getvalue()
