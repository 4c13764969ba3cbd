"""A new backend, allocation or selection needs no change to the rest of the package."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

from hf_ladder import Allocation, Backend, FixedAllocation, LadderError, LadderPruner, LadderPruningConfig, load_ladder
from hf_ladder.pruning.backends.selection import Selection
from tests.support import toys
from tests.support.check_values import backend_named, factors_for
from tests.support.tiny import BACKENDS, block_matrices, make_ids, make_model, prune, run, same_rungs


@pytest.fixture
def my_file(workspace, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    return Path(shutil.copy(toys.__file__, "my.py"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [
        "--sparsities 0.25 0.5",
        "--sparsities 0.25 0.5 --search exact --step-fraction 0.5",
        "--sparsities 0.25 0.5 --allocation owl",
        "--sparsities 0.25 0.5 --allocation my.py:LaterIsSparser",
        "--sparsities 0.25 0.5 --allocation my.py:InTurn",
        "--sparsities 2:4",
    ],
)
def test_a_users_backend_works_everywhere_and_its_family_loads_without_it(method, my_file):
    make_model("mixtral").save_pretrained("experts")
    command = f"prune experts --output family --backend my.py:BrainDamage --num-samples 4 {method}"
    assert run(f"{command} --dry-run") == 0
    assert run(command) == 0
    my_file.unlink()
    matrices = block_matrices(load_ladder("family")).values()
    assert 2 * sum(int((matrix == 0).sum()) for matrix in matrices) == sum(matrix.numel() for matrix in matrices)
    assert "BrainDamage" in Path("family/README.md").read_text()


@pytest.mark.parametrize("backend", ["my.py:Largest", "tests.support.toys:Largest", "custom:Largest"])
def test_saved_settings_import_nothing(backend, my_file, capsys):
    my_file.write_text("open('ran', 'w')")
    Path("settings.json").write_text(json.dumps({"backend": backend}))
    assert run("prune base --config settings.json --dry-run") == 1
    assert backend in capsys.readouterr().err
    assert not Path("ran").exists()


def test_saved_settings_take_the_class_again(tmp_path):
    config = LadderPruningConfig(backend=toys.Largest)
    config.save_pretrained(tmp_path)
    assert LadderPruningConfig.from_pretrained(tmp_path, backend=toys.Largest) == config


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--backend gone.py:Largest", "gone.py is not a Python file"),
        ("--backend my.py:Smallest", "defines no 'Smallest'"),
        ("--backend my.py:InTurn", "not a subclass of hf_ladder.Backend"),
        ("--allocation my.py:Allocation", "lacks the method advance"),
        ("--backend best", "or a subclass of hf_ladder.Backend"),
    ],
)
def test_a_wrong_name_is_refused_in_one_line(flag, message, my_file, capsys):
    assert run(f"prune base --output family {flag}") == 1
    assert message in capsys.readouterr().err


class TooFewArguments(Backend):
    def prune(self, weight, mask):
        return weight, mask


class OwnCount(Backend):
    def prune(self, weight, mask, select, inputs, outputs):
        return weight, weight > 0


class Reviving(Backend):
    def prune(self, weight, mask, select, inputs, outputs):
        return weight, select(torch.ones_like(weight), mask.flip(0))


class Undecided(Backend):
    def prune(self, weight, mask, select, inputs, outputs):
        return weight, select(weight * torch.nan, mask)


class Misspelt(toys.BrainDamage):
    input_statistic = "diag"


class Boasting(toys.BrainDamage):
    can_repair = True


class Impatient(Allocation):
    def advance(self, budget):
        self.pruning.propose(self.pruning.targets[0], 1)


class Backwards(Allocation):
    def advance(self, budget):
        yield from self.pruning.remove_by_block({self.pruning.targets[0]: -1})


class Idle(Allocation):
    def advance(self, budget):
        yield


class OneOffset(FixedAllocation):
    def offsets(self, blocks):
        return [0.1]


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ({"backend": TooFewArguments}, "prune.self, weight, mask, select, inputs, outputs"),
        ({"backend": OwnCount}, "must return the mask"),
        ({"backend": Reviving}, "must return the mask"),
        ({"backend": toys.Largest()}, "a subclass of"),
        ({"backend": Undecided}, "hold no NaN"),
        ({"backend": Misspelt}, "input_statistic must be"),
        ({"backend": Boasting}, "lacks the method inverse_curvatures"),
        ({"allocation": Impatient, "backend": "wanda"}, "call curvature.refresh first"),
        ({"allocation": Backwards}, "cannot lose -1 more"),
        ({"allocation": Idle}, "ended with 0 weights masked"),
        ({"allocation": OneOffset}, "for each of the 14 matrices"),
    ],
)
def test_a_method_that_breaks_the_rules_is_named(method, message):
    with pytest.raises(LadderError, match=message):
        prune(**{"allocation": "uniform", "backend": "magnitude"} | method)


def test_a_users_backend_prunes_by_its_own_rule():
    dense, ids = make_model(), make_ids()
    block = dense.model.layers[0]
    inputs = block.input_layernorm(dense.model.embed_tokens(ids.to(dense.device))).flatten(0, 1)
    scores = block.self_attn.q_proj.weight.square() * inputs.square().sum(0)
    pruned = prune(rows=ids, backend=toys.BrainDamage, allocation="uniform", sparsities=0.5)
    assert torch.equal(pruned.model.layers[0].self_attn.q_proj.weight != 0, scores > scores.median())


def test_a_users_allocation_sets_each_matrixs_sparsity():
    matrices = prune(allocation=toys.LaterIsSparser, sparsities=0.5).ladder.report["rungs"][0]["matrices"]
    for name, sparsity in matrices.items():
        assert sparsity == pytest.approx(0.42 if ".0." in name else 0.58, abs=0.01)


class InPlace(Backend):
    def prune(self, weight, mask, select, inputs, outputs):
        mask &= select(weight.abs(), mask)
        return weight.mul_(mask), mask


class AtRandom(Backend):
    def prune(self, weight, mask, select, inputs, outputs):
        return weight, select(torch.rand_like(weight), mask)


def test_a_backend_may_work_in_place():
    assert same_rungs(prune(backend=InPlace), prune(backend="magnitude"))


def stop_at_a_rung(progress):
    if progress.event == "rung":
        raise KeyboardInterrupt


class Forgetful(toys.InTurn):
    saved = ("turn", "seen")
    seen = (1, 2)


@pytest.mark.parametrize("allocation", [toys.InTurn, Forgetful])
def test_a_users_methods_resume_to_the_same_family_or_not_at_all(allocation, tmp_path, caplog):
    config = LadderPruningConfig(sparsities=[0.1, 0.3], allocation=allocation, backend=AtRandom)
    with pytest.raises(KeyboardInterrupt):
        LadderPruner(config, callbacks=[stop_at_a_rung], checkpoint_dir=tmp_path).prune(make_model(), make_ids())
    resumed = LadderPruner(config, checkpoint_dir=tmp_path).prune(make_model(), make_ids())
    assert same_rungs(resumed, LadderPruner(config).prune(make_model(), make_ids()))
    assert ("seen is not plain JSON" if allocation is Forgetful else "Resuming") in caplog.text


def test_a_backend_that_was_edited_does_not_resume_the_old_ones_run(my_file, monkeypatch, capsys):
    command = "prune base --output family --backend my.py:Largest --sparsities 0.2 0.4 --num-samples 4"
    with monkeypatch.context() as patch:
        patch.setattr("hf_ladder.family.builder.FamilyBuilder.build", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            run(command)
    my_file.write_text(my_file.read_text() + "POWER = 2")
    assert run(command) == 1
    assert "different backend" in capsys.readouterr().err


class TwoOfFour(Selection):
    def __call__(self, scores, mask):
        groups = scores.reshape(-1, 4)
        return mask & (groups.argsort(1).argsort(1) >= 2).view(mask.shape)


@pytest.mark.parametrize("name", BACKENDS)
def test_every_backend_follows_any_selection(name):
    torch.manual_seed(0)
    backend, weight = backend_named(name)(), torch.randn(12, 260)
    factors = factors_for(backend, torch.randn(400, 260), torch.randn(400, 12))
    pruned, mask = backend.prune(weight, torch.ones(12, 260, dtype=torch.bool), TwoOfFour(), *factors)
    assert (mask.view(-1, 4).sum(1) == 2).all()
    assert torch.equal(pruned != 0, mask)
