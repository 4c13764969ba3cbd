"""docs/model-types.md says what today's code does: a varied two dozen are run again, and every type is estimated."""

import re
from pathlib import Path

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks.architectures import BITS, FAILS, NOT_BUILT, REFUSED, WORKS, outcome
from benchmarks.tiny_models import tiny_config
from hf_ladder import LadderError, LadderPruningConfig, estimate_pruning

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/model-types.md").read_text(encoding="utf-8")
OUTCOMES = {
    name: (status, note) for name, status, note in re.findall(r"^\| ([a-z]\S*) \| (.*?) \| (.*) \|$", PAGE, re.M)
}
OUT_OF_DATE = "Write the page again: python -m benchmarks.architectures --output docs/model-types.md"

VARIED = [
    *("falcon", "bloom", "cohere2", "phi3", "olmo2", "nanochat", "gpt_bigcode", "bart"),  # plain blocks
    *("gemma3", "gemma3n_text", "gemma4", "gemma4_unified_text"),  # towers, and blocks that differ
    *("mamba", "jamba", "zamba2", "qwen3_next", "lfm2", "recurrent_gemma"),  # recurrent and hybrid
    *("qwen2_moe", "gpt_oss", "llama4_text", "dbrx", "deepseek_v3", "granitemoe"),  # experts
]


def test_the_page_has_every_type_and_the_readme_its_counts():
    assert set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) <= OUTCOMES.keys(), OUT_OF_DATE
    statuses = [status for status, _ in OUTCOMES.values()]
    assert FAILS not in statuses
    counts = f"{statuses.count(WORKS)} of the {len(statuses) - statuses.count(NOT_BUILT)} [model types]"
    assert counts in (ROOT / "README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("model_type", VARIED)
def test_a_type_works_as_the_page_says(model_type):
    status, note = outcome(model_type)
    assert status == WORKS, note
    assert (status, note) == OUTCOMES[model_type], OUT_OF_DATE


@pytest.mark.parametrize("model_type", [name for name, (status, _) in OUTCOMES.items() if status == REFUSED])
def test_a_type_is_refused_as_the_page_says(model_type):
    assert outcome(model_type) == OUTCOMES[model_type], OUT_OF_DATE


@pytest.mark.parametrize("model_type", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_every_type_is_estimated_or_refused(model_type):
    status = OUTCOMES[model_type][0]
    if status == NOT_BUILT:
        pytest.skip("No tiny model of this type runs.")
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(tiny_config(CONFIG_MAPPING[model_type]))
    try:
        estimate = estimate_pruning(skeleton, LadderPruningConfig(sizes=[f"{BITS}bpw"]), device="cuda")
    except LadderError:
        assert status == REFUSED, OUT_OF_DATE
    else:
        assert estimate.memory["cuda"] > sum(parameter.nbytes for parameter in skeleton.parameters())
