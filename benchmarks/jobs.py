"""What is measured. A job is one process: it prunes one model once, and scores some of the rungs."""

import re
from dataclasses import dataclass, replace
from typing import Any

PYTHIA = "EleutherAI/pythia-70m"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
OTHER_MODELS = ("distilbert/distilgpt2", SMOLLM2)
NINE = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
SCORED = (0.5, 0.7, 0.8, 0.9)
LLM_COMPRESSOR = "llm-compressor SparseGPT"
#: Begins the names of the methods that run in the last release.
RELEASE = "0.2.0"

BASELINES = {
    "uniform SparseGPT": {"allocation": "uniform", "backend": "sparsegpt"},
    "OWL SparseGPT": {"allocation": "owl", "backend": "sparsegpt"},
    "DSA SparseGPT": {"allocation": "dsa", "backend": "sparsegpt"},
    "LSAC SparseGPT": {"allocation": "lsa", "backend": "sparsegpt"},
    "uniform ADMM": {"allocation": "uniform", "backend": "admm"},
}


@dataclass(frozen=True)
class Job:
    #: The table's row. Jobs with the same model and method share one, and their times add up.
    method: str
    config: dict[str, Any] | None
    scored: tuple[float, ...]
    model: str = PYTHIA
    #: The rungs whose KL is measured on each kind of text. A job with any also saves its family.
    kinds: tuple[float, ...] = ()
    preset: str | None = None
    #: The settings of a run to go on from.
    start: dict[str, Any] | None = None
    #: Rows of C4; None leaves the model to write its own.
    rows: int | None = 32
    #: Use random weights, in this many blocks.
    blocks: int | None = None
    seed: int = 0
    #: N:M, in the place of the one sparsity that it comes to.
    pattern: str | None = None
    #: Split the MLPs' inputs into blocks as a model of real widths has them, however narrow this one is.
    splits_inputs: bool = False

    @property
    def sparsities(self) -> tuple[float, ...]:
        return self.config["sparsities"] if self.config else ()

    @property
    def name(self) -> str:
        words = [
            self.model.rpartition("/")[2],
            *re.sub("[.:]", "-", re.sub("[,%]", "", self.method)).split(),
        ]
        return "-".join([*words, *(f"{100 * sparsity:g}" for sparsity in self.sparsities)]).lower()


def nested(method: str, sparsities: tuple[float, ...], settings: dict[str, Any] | None = None, **job: Any) -> Job:
    scored = tuple(sparsity for sparsity in sparsities if sparsity in SCORED)
    return Job(method, {**(settings or {}), "sparsities": sparsities}, **{"scored": scored} | job)


def separate(method: str, sparsities: tuple[float, ...], settings: dict[str, Any], **job: Any) -> list[Job]:
    """One run from the dense model for each sparsity, as the baselines are published."""
    return [nested(method, (sparsity,), settings, **job) for sparsity in sparsities]


def _headline() -> list[Job]:
    return [
        Job("dense", None, (0.0,)),
        nested("default", NINE, kinds=(0.5, 0.7)),
        nested(f"{RELEASE} default", NINE, kinds=(0.5, 0.7)),
        nested("quick", NINE, preset="quick", kinds=(0.5, 0.7)),
        *(nested(LLM_COMPRESSOR, (rung,), kinds=(rung,) if rung in (0.5, 0.7) else ()) for rung in NINE),
        *(job for method, settings in BASELINES.items() for job in separate(method, SCORED, settings)),
    ]


def _no_data() -> list[Job]:
    """The model writes its own calibration rows."""
    jobs = []
    for method in ("default, no data", f"{RELEASE} default, no data"):
        jobs.append(nested(method, (0.5, 0.7), rows=None, kinds=(0.5, 0.7)))
    for method in ("default, no data", f"{RELEASE} default, no data"):
        jobs.append(nested(method, (0.3, 0.5), model=SMOLLM2, rows=None, kinds=(0.5,)))
    split = nested("default, no data, inputs split", (0.3, 0.5), model=SMOLLM2, rows=None, kinds=(0.5,))
    jobs.append(replace(split, splits_inputs=True))
    return jobs


def _models() -> list[Job]:
    jobs = []
    for model in OTHER_MODELS:
        jobs += [Job("dense", None, (0.0,), model), nested("default", (0.7, 0.8), model=model)]
        for method, settings in BASELINES.items():
            jobs += separate(method, (0.7, 0.8), settings, model=model)
    return jobs


def _patterns() -> list[Job]:
    return [nested(f"{method}, 2:4", (0.5,), pattern="2:4") for method in ("default", LLM_COMPRESSOR)]


def _exact() -> list[Job]:
    """On 8 rows: on 32, exact search alone would take hours."""
    return [
        nested("exact search, 8 rows", (0.5, 0.7, 0.8), preset="paper", rows=8),
        *separate("uniform SparseGPT, 8 rows", (0.5, 0.7, 0.8), BASELINES["uniform SparseGPT"], rows=8),
        nested("default, 8 rows", (0.5, 0.7, 0.8), rows=8),
    ]


def _ablations() -> list[Job]:
    """The paper's, which use perplexity as the criterion and know no repair."""
    high = (0.7, 0.8, 0.9)
    plain = {"criterion": "perplexity", "repair_passes": 0}
    names = {"magnitude": "magnitude", "wanda": "Wanda", "sparsegpt": "SparseGPT", "admm": "ADMM", "fisher": "fisher"}
    jobs = []
    for backend, name in names.items():
        jobs += separate(f"uniform {name}", high, {"allocation": "uniform", "backend": backend})
        jobs.append(nested(f"LADDER {name}", high, plain | {"backend": backend}))
    plain["backend"] = "sparsegpt"
    for name in ("OWL", "DSA", "LSAC"):
        baseline = BASELINES[f"{name} SparseGPT"]
        jobs += separate(f"{name} SparseGPT", high, baseline)
        jobs.append(nested(f"{name} to 70%, then LADDER", high[1:], plain, start=baseline | {"sparsities": (0.7,)}))
    return [*jobs, *separate("LADDER SparseGPT, independent", (0.9,), plain)]


def _scaling() -> list[Job]:
    """With no seeded rows, of which the smaller set would get a larger share."""
    sizes = {"3 blocks, 16 rows": (3, 16), "12 blocks, 16 rows": (12, 16), "3 blocks, 160 rows": (3, 160)}
    return [
        nested(name, (0.5,), {"seeded_rows": 0}, blocks=blocks, rows=rows, scored=())
        for name, (blocks, rows) in sizes.items()
    ]


SUITES = {
    "headline": _headline(),
    "no-data": _no_data(),
    "models": _models(),
    "patterns": _patterns(),
    "exact": _exact(),
    "ablations": _ablations(),
    "scaling": _scaling(),
}
