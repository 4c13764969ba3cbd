"""The types of the entries in a family's report. A report that is read from a file is checked against them.

To store something new, add a `NotRequired` key here: families that were saved before will not have it.
"""

from typing import NotRequired, TypedDict

from hf_ladder.rung_names import RungName, Rungs


class Origin(TypedDict):
    """The model that the family was pruned from."""

    name: str
    on_hub: bool
    dtype: str
    #: What tells it from a namesake: for each of some dtypes, a digest of all its weights rounded to that.
    identity: NotRequired[dict[str, str]]
    #: Families up to 0.3.0 have this in its place, which covers only the first values of each matrix.
    digest: str | None
    licence: dict[str, object]
    revision: NotRequired[str | None]
    as_published: NotRequired[bool]


# In this form because "class" cannot be the name of a field.
ModelEntry = TypedDict(
    "ModelEntry",
    {
        "origin": Origin,
        "name": str,
        "class": str,
        "dtype": str,
        "parameters": int,
        "target_weights": int,
        "bytes": NotRequired[int],
    },
)


class CodesEntry(TypedDict):
    """How a quantized rung holds its weights."""

    #: The mean width of a target's survivor.
    bits: float
    #: Of each quantized tensor, the embeddings and the head among them.
    widths: dict[str, int]
    exact_weights: int
    #: What the sparse runtime holds for the targets, and for all the quantized tensors.
    target_bytes: int
    bytes: int
    #: The size that was asked for, if one was.
    fits: NotRequired[str]


class RungEntry(TypedDict):
    rung: RungName
    sparsity: float
    masked: int
    #: None once the rung has been trained.
    calibration_loss: float | None
    #: Each matrix's sparsity.
    matrices: dict[str, float]
    #: Such as "2:4".
    pattern: NotRequired[str]
    codes: NotRequired[CodesEntry]
    #: The index of the run that made it.
    run: NotRequired[int]
    bytes: NotRequired[int]
    #: By kind of text.
    held_out_kl: NotRequired[dict[str, float]]
    #: "dense", "input" or "teacher".
    kl_from: NotRequired[str]


class DataOrigin(TypedDict):
    """Where rows came from. It holds no text and no local path."""

    source: str
    #: The paper's sampler of C4 says where each row lies.
    dataset: NotRequired[str]
    file: NotRequired[str]
    documents: NotRequired[list[int]]
    offsets: NotRequired[list[int]]


class DataEntry(DataOrigin):
    num_samples: int
    seq_len: int
    sha256: str
    #: How many rows there are of each kind of text.
    kinds: NotRequired[dict[str, int]]


class SettingsEntry(TypedDict):
    """Those that readers rely on. The entry holds every other setting too."""

    allocation: str
    search: str
    backend: str
    criterion: str
    target_modules: NotRequired[str | list[str] | None]
    exclude_modules: NotRequired[str | list[str] | None]


class StartEntry(TypedDict):
    masked: int
    calibration_loss: float
    #: Whether nobody had pruned the model. It may have had some zeros all the same.
    is_dense: NotRequired[bool]


class StepEntry(TypedDict):
    round: int
    matrix: str
    removed: int
    damage: float | None


class RepairEntry(TypedDict):
    masked: int
    passes: NotRequired[float]
    before: float
    kept: bool
    #: None if it was not finite.
    after: float | None


class RunEntry(TypedDict):
    """One call of `apply_ladder`."""

    requested: dict[str, object]
    settings: SettingsEntry
    versions: dict[str, str]
    device: str
    processes: NotRequired[int]
    #: The dtypes of the forward and the backward matrix products.
    products: NotRequired[dict[str, str]]
    seconds: float
    calibration: DataEntry
    reference: NotRequired[str]
    start: StartEntry
    steps: NotRequired[list[StepEntry]]
    repairs: NotRequired[list[RepairEntry]]
    extra_damping: NotRequired[dict[str, float]]


class QuantizationEntry(TypedDict):
    """A call of `quantize_ladder`."""

    bits: float
    seed: int
    calibration: DataEntry
    seconds: float
    repairs: list[RepairEntry]


class DistilledRung(TypedDict):
    rung: RungName
    sparsity: float
    before: float
    after: float


class DistillationEntry(TypedDict):
    settings: NotRequired[dict[str, object]]
    data: DataEntry
    updates: int
    seconds: NotRequired[float]
    held_out: bool
    teacher_loss: float
    #: Whether the teacher was the family's dense model.
    from_dense: NotRequired[bool]
    rungs: list[DistilledRung]


class ScoreRow(TypedDict):
    """The keys that say which model a row of results is of."""

    #: None for the dense model. A plain checkpoint that is pruned is named by its sparsity.
    rung: RungName | None
    #: 0 for the dense model.
    sparsity: float


DENSE_ROW = ScoreRow(rung=None, sparsity=0.0)


class TextRow(ScoreRow):
    """What is measured of one model on one corpus."""

    data: str
    #: Of the tokens. It tells files of one name apart.
    sha256: NotRequired[str]


class LossRow(TextRow):
    loss: float
    perplexity: float
    tokens: int
    seq_len: int
    chat: NotRequired[bool]
    #: These three are there if the dense model was scored too.
    kl: NotRequired[float]
    worst_kl: NotRequired[float]
    same_top_token: NotRequired[float]


class ShownAnswer(TypedDict):
    prompt: str
    answer: str


class GenerationRow(TextRow):
    prompts: int
    ended: float
    looped: float
    samples: NotRequired[list[ShownAnswer]]


class TaskRow(ScoreRow):
    task: str
    metric: str
    value: float
    stderr: float | None
    limit: float | None


#: The name of the row that holds the mean of the paper's tasks.
MEAN_TASK = "mean"


class EvaluationEntry(TypedDict):
    losses: list[LossRow]
    tasks: list[TaskRow]
    generations: list[GenerationRow]


class SpeedRow(TypedDict):
    #: This and the sparsity are None for the dense model in stock transformers.
    rung: RungName | None
    sparsity: float | None
    tokens_per_second: float
    prompt_seconds: float
    bytes: int
    target_bytes: NotRequired[int]
    setup: str


class Report(TypedDict):
    model: ModelEntry
    rungs: list[RungEntry]
    runs: list[RunEntry]
    distillations: list[DistillationEntry]
    evaluation: EvaluationEntry
    speed: list[SpeedRow]
    fine_tuned: bool
    quantization: NotRequired[QuantizationEntry]
    #: The rung that loads when none is named, if the family's maker has chosen one.
    default: NotRequired[RungName]


def rungs_of(report: Report) -> Rungs:
    return {entry["rung"]: entry["sparsity"] for entry in report["rungs"]}


def default_rung(report: Report) -> RungName:
    return report.get("default", report["rungs"][-1]["rung"])


def is_dense(row: ScoreRow) -> bool:
    return row["rung"] is None


def is_quantized(report: Report) -> bool:
    return any("codes" in rung for rung in report["rungs"])
