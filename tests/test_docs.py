"""The manual's snippets and commands run as they are written, with a tiny model under the real one's name."""

import re
import shlex
from pathlib import Path

import pytest

from hf_ladder import Allocation
from hf_ladder.cli import main
from tests.support.quantizing import wide_model
from tests.support.sequences import chat_tokenizer, exchanges
from tests.support.tasks import write_paper_tasks, write_rows
from tests.support.tiny import make_texts, prune, run

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODEL = "EleutherAI/pythia-70m"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def commands(page):
    lines = [line.partition("&& ")[2] or line for block in blocks(page, "bash") for line in block.splitlines()]
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("hf-ladder ")]


@pytest.fixture
def files(hub, workspace, monkeypatch):
    """What the pages take for granted. The default amounts of text are cut, since they would take most of the time."""
    monkeypatch.setattr("hf_ladder.calibration.text.DEFAULT_COUNT", {"cpu": 6, "cuda": 6})
    monkeypatch.setattr("hf_ladder.calibration.text.LEAST_COUNT_WITH_ADDED", 6)
    wide_model(max_position_embeddings=256).save_pretrained("tiny")
    chat_tokenizer().save_pretrained("tiny")
    hub.create(MODEL, files={path.name: path.read_bytes() for path in Path("tiny").iterdir()})
    for seed, name in enumerate(["train.txt", "test.txt"]):
        Path(name).write_text("\n".join(make_texts(80, seed=seed)))
    write_rows(Path("chats.jsonl"), [{"messages": chat} for chat in exchanges(3)])
    Path("tasks").mkdir()
    write_paper_tasks(Path("tasks"))


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if commands(p) or blocks(p, "python")], ids=lambda page: page.name)
def test_a_pages_commands_and_snippets_run(page, files, capsys):
    if not any(words[0] == "prune" and "family" in words for words in commands(page)):
        assert run(f"prune {MODEL} --output family --sparsities 0.3 0.5 0.7 --num-samples 4") == 0
    for words in commands(page):
        assert main(words) == 0, (words, capsys.readouterr().err)
    for snippet in blocks(page, "python"):
        exec(snippet, names := {"__name__": "snippet"})
        for name, defined in names.items():  # a page may only define an allocation
            if isinstance(defined, type) and issubclass(defined, Allocation) and defined.__module__ == "snippet":
                assert prune(allocation=defined, sparsities=0.2, repair_passes=0).ladder.sparsity == 0.2, name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text(encoding="utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], link
