"""Publish a family in a private repo, with its densest rung as a plain checkpoint too. Run `hf auth login` first.

python examples/publish.py FAMILY REPO_ID
"""

import sys

from transformers import AutoModelForCausalLM

from hf_ladder import load_ladder

family, repo = sys.argv[1:]
model = load_ladder(family)
densest = model.ladder.sparsities[0]
commit = model.ladder.push_to_hub(repo, private=True, plain_rungs=[densest])
print(commit.commit_url)

# What a reader does: with the plugin, any rung, and only its files; without it, the plain one.
print(load_ladder(repo, sparsity=densest).ladder)
print(AutoModelForCausalLM.from_pretrained(repo, revision=f"sparsity-{densest}").num_parameters(), "parameters")
