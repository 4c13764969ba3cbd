"""What `model.ladder` shows."""

import copy
import re

from tests.support.tiny import QUICK, prune


def test_its_members_are_those_in_the_manual(request):
    section = (request.config.rootpath / "docs/pruning.md").read_text().partition("## `model.ladder`")[2]
    cells = [line.split("|")[1] for line in section.partition("\n## ")[0].splitlines() if line.startswith("| `")]
    documented = set(re.findall(r"`(\w+)", " ".join(cells))) - {"print"}
    assert {name for name in dir(prune(**QUICK).ladder) if not name.startswith("_")} == documented


def test_the_report_has_scores_only_while_the_weights_are_those_that_were_scored():
    model = prune(**QUICK)
    scored = copy.deepcopy(model.ladder.report)
    model.model.norm.weight.data *= 2
    assert [rung["held_out_kl"] for rung in model.ladder.report["rungs"]] == [{}, {}]
    model.model.norm.weight.data /= 2
    assert model.ladder.report == scored
