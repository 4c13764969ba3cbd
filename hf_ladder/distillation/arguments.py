"""The settings of a distillation."""

import logging
from dataclasses import dataclass
from typing import Any, Self

import torch
from transformers import TrainingArguments, get_scheduler

from hf_ladder.config import READ_AS_HELP, field_parts, flag_field
from hf_ladder.errors import LadderError
from hf_ladder.sparsity import parse_sparsities

logger = logging.getLogger(__name__)

#: The length of a run, unless it is set: as many updates as the paper's recipe makes.
DEFAULT_UPDATES = 640
#: The default batch. A larger one has less noise, but takes more memory, and leaves fewer updates for the same time.
_BATCH_TOKENS, _MOST_IN_A_BATCH = 2048, 8
PAPER: dict[str, Any] = {
    "values": "shared",
    "start": "dense",
    "temperature": 2.0,
    "rungs_per_step": 0,
    "rung_weights": "equal",
    "per_rung_vectors": False,
    "train_embeddings": True,
    "train_on_prompts": True,
    "varied_text": False,
    "keep_best": False,
    "precision": "full",
    "memory": "full",
    "learning_rate": 1e-4,
    "vector_rate_factor": 1.0,
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "lr_scheduler_type": "constant",
    "warmup_steps": 0,
    "max_grad_norm": 0.0,
    "num_train_epochs": 5,
    "per_device_train_batch_size": 1,
    "activation_checkpointing": True,
    "data": "c4",
    "num_samples": 128,
    "seq_len": 2048,
    "seed": 0,
}
_POSITIVE = (
    *("temperature", "vector_rate_factor", "num_train_epochs", "num_samples", "gradient_accumulation_steps"),
    *("per_device_train_batch_size", "per_device_eval_batch_size"),
)


@dataclass
class LadderDistillationArguments(TrainingArguments):
    """`TrainingArguments`, with defaults that suit distillation and the settings below."""

    values: str = flag_field(
        "auto",
        "one set of values for all rungs (small), or one for each (best); auto keeps the family's kind",
        choices=("auto", "shared", "per_rung"),
    )
    start: str = flag_field("family", "the weights that training starts from", choices=("family", "dense"))
    sparsities: list[float] | None = flag_field(None, "the rungs to train (all)")
    temperature: float = flag_field(1.0, "T, in the loss T² · KL(teacher ‖ student)")
    rungs_per_step: int = flag_field(2, "with shared values, how many rungs each update trains; 0 for all")
    rung_weights: str = flag_field(
        "relative",
        "with shared values: weigh each rung's KL against the one that it starts with, or all alike",
        choices=("relative", "equal"),
    )
    per_rung_vectors: bool = flag_field(True, "with shared values, end by giving each rung its own norms and biases")
    train_embeddings: bool = flag_field(False, "with shared values, train the embeddings, head and routers too")
    train_on_prompts: bool = flag_field(
        True, "in chats, imitate the teacher on the prompts too, and not only on answers"
    )
    vector_rate_factor: float = flag_field(12.0, "the learning rate of norms and biases, as a multiple of the other")
    keep_best: bool = flag_field(True, "keep only what leaves no rung worse on the held-out sequences")
    precision: str = flag_field(
        "auto", "auto samples a large vocabulary, and takes some products in bfloat16", choices=("auto", "full")
    )
    memory: str = flag_field(
        "auto",
        "full trains in float32 with Adam; lean in 16 bits with Adafactor; auto is lean only if full would not fit",
        choices=("auto", "full", "lean"),
    )
    check_memory: bool = flag_field(True, "refuse a run that is not expected to fit")
    data: str = flag_field(
        "self", "without a train_dataset: self, c4, wikitext2, a file, a folder or a Hub data set id"
    )
    varied_text: bool = flag_field(True, "with self: chats and seeded sequences too, and not only plain samples")
    text_column: str | None = flag_field(None, "the data set's column of text, messages or token ids")
    read_as: list[str] | None = flag_field(None, READ_AS_HELP, metavar="NAME=PART")
    num_samples: int | None = flag_field(None, "the most sequences to train on (as many as the updates can use)")
    seq_len: int | None = flag_field(None, "tokens in a sequence (256 on a CPU, 1024 on a GPU)")
    overwrite: bool = flag_field(False, "replace a family that is in output_dir")

    num_train_epochs: float | None = flag_field(
        None, "passes over the sequences (640 updates, in at most five passes, or two with self)"
    )
    per_device_train_batch_size: int | None = flag_field(
        None, "sequences in a training pass, on each device (2,048 tokens' worth)"
    )
    per_device_eval_batch_size: int = flag_field(4, "sequences in a held-out pass, on each device")
    learning_rate: float | None = flag_field(None, "the matrices' peak rate (up to 3e-4, by a stage's KL and length)")
    adam_beta1: float = flag_field(0.8, "Adam's β₁")
    adam_beta2: float = flag_field(0.99, "Adam's β₂")
    warmup_steps: float = flag_field(0.1, "warm-up at the start of each stage: steps, or below 1 a share")
    logging_steps: float = flag_field(10, "updates between logs")
    save_steps: float = flag_field(200, "updates between checkpoints")
    save_total_limit: int | None = flag_field(2, "the most checkpoints to keep")
    activation_checkpointing: bool | None = flag_field(
        None, "run each block again for the backward pass (where memory is short)", nargs="?", const=True
    )
    use_cpu: bool = flag_field(False, "use the CPU even if there is a GPU")
    hub_strategy: str = flag_field("end", "only the finished family is pushed", choices=("end",))

    def __post_init__(self) -> None:
        self._check_own()
        has_other_device = torch.accelerator.is_available() or torch.backends.mps.is_available()
        if has_other_device and not torch.cuda.is_available() and not self.use_cpu:
            # Apple's GPUs, for one, have no float64, in which the losses are summed.
            logger.warning("Distillation runs on CUDA devices and CPUs only, so it will use the CPU.")
            self.use_cpu = True
        # Supported Trainers go by either name. Their checks turn None into False, which a copy would take for a choice.
        recomputes, by_old_name = self.activation_checkpointing, vars(self).get("gradient_checkpointing")
        self.leaves_checkpointing_open = recomputes is None and not by_old_name
        super().__post_init__()
        if self.leaves_checkpointing_open:
            self.activation_checkpointing, self.gradient_checkpointing = None, by_old_name
        else:
            self.activation_checkpointing = self.gradient_checkpointing = recomputes is None or recomputes
        try:
            optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
            get_scheduler(self.lr_scheduler_type, optimizer, 1, 10**6, self.lr_scheduler_kwargs)
        except (ValueError, TypeError) as error:
            raise LadderError(f"The learning rate's schedule needs other lr_scheduler_kwargs: {error}") from None
        self.dataloader_pin_memory &= self.device.type == "cuda"

    @property
    def has_default_optimizer(self) -> bool:
        return self.optim == self.__dataclass_fields__["optim"].default

    @property
    def may_sample_vocabulary(self) -> bool:
        """Whether the loss may use a sample of the vocabulary. That is right only at T = 1, and with a fixed head."""
        return self.precision == "auto" and self.temperature == 1 and not self.train_embeddings

    @property
    def place_model_on_device(self) -> bool:
        """Trainer must not move the model: the distiller moves a copy of the weights, for as long as it trains."""
        return False

    def batch_size(self, length: int) -> int:
        """How many sequences of `length` tokens a training pass takes, on each device."""
        return self.per_device_train_batch_size or min(_MOST_IN_A_BATCH, max(1, _BATCH_TOKENS // length))

    def sequences_per_update(self, length: int) -> int:
        return self.batch_size(length) * self.gradient_accumulation_steps * self.world_size

    @classmethod
    def paper(cls, output_dir: str | None = None, **overrides: Any) -> Self:
        """The paper's recipe. It names no schedule, clipping or weight decay, so there is none."""
        return cls(output_dir, **PAPER | overrides)

    def _check_own(self) -> None:
        for name in ("values", "start", "rung_weights", "precision", "memory", "hub_strategy"):
            if (value := getattr(self, name)) not in (choices := self.__dataclass_fields__[name].metadata["choices"]):
                raise LadderError(f"{name} must be one of {', '.join(choices)}; got {value!r}.")
        for name in _POSITIVE:
            if (value := getattr(self, name)) is not None and not 0 < value < float("inf"):
                raise LadderError(f"{name} must be above 0, got {value}.")
        if self.rungs_per_step < 0 or (self.learning_rate or 0) < 0 or self.max_steps == 0:
            raise LadderError("rungs_per_step and learning_rate cannot be negative, nor max_steps 0.")
        if self.sparsities is not None:
            self.sparsities = parse_sparsities(self.sparsities)
        self.read_as = [f"{name}={part}" for name, part in field_parts(self.read_as).items()] or None
        if self.load_best_model_at_end:
            raise LadderError("load_best_model_at_end does not apply: keep_best keeps each rung's best state.")
        if self.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy"):
            raise LadderError(f"lr_scheduler_type={self.lr_scheduler_type!r} cannot follow a loss that changes rungs.")
