"""The settings of a pruning run. This module does not import torch: the command line's flags come from it."""

import dataclasses
import difflib
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import InitVar, dataclass, field
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from hf_ladder.errors import LadderError
from hf_ladder.rung_names import Rungs, parse_rung
from hf_ladder.sparsity import listed, parse_pattern, parse_sparsities, parse_sparsity
from hf_ladder.utils.sizes import parse_size

if TYPE_CHECKING:
    from transformers import PreTrainedModel

CONFIG_FILE = "ladder_config.json"
#: Settings are saved with only the name of a user's own criterion, backend or allocation, after these.
CALLABLE_PREFIX, CUSTOM_PREFIX = "callable:", "custom:"
MAX_RUNGS = 100
#: Of a quantized survivor, in bits.
NARROWEST, WIDEST, DEFAULT_BITS = 2, 8, 3
_DEFAULT_RUNGS = (0.3, 0.5, 0.7, 0.9)
_MAX_SIZES = 16
#: For `step_fraction`. Longer steps take fewer sweeps, but their damage is estimated worse. The second is the paper's.
_DEFAULT_STEP = {"fast": 0.3, "exact": 0.2}

#: What the user says that some fields of the data are: `{"reply": "answer"}`, or as a command has it, `reply=answer`.
ReadAs = Mapping[str, str] | Sequence[str] | None
_PARTS = ("prompt", "context", "answer", "system", "reasoning", "text", "messages", "tools", "ignore")
READ_AS_HELP = f"what a field or a role in the data is, such as reply=answer; the parts are {', '.join(_PARTS)}"


#: Each name, and where its class is. They are imported when a run starts, so that `--help` needs no torch.
BACKENDS = {
    "fisher": "hf_ladder.pruning.backends.fisher:Fisher",
    "admm": "hf_ladder.pruning.backends.admm:Admm",
    "sparsegpt": "hf_ladder.pruning.backends.sparsegpt:SparseGpt",
    "wanda": "hf_ladder.pruning.backends.wanda:Wanda",
    "magnitude": "hf_ladder.pruning.backends.magnitude:Magnitude",
}
ALLOCATIONS = {
    "ladder": "hf_ladder.pruning.allocation.fast:FastSearch",
    "uniform": "hf_ladder.pruning.allocation.baselines.fixed:Uniform",
    "owl": "hf_ladder.pruning.allocation.baselines.owl:Owl",
    "dsa": "hf_ladder.pruning.allocation.baselines.dsa:Dsa",
    "lsa": "hf_ladder.pruning.allocation.baselines.lsa:Lsa",
}
#: The settings that take a class in place of a name, and the class that it must derive from.
OWN_CLASSES = {"backend": "Backend", "allocation": "Allocation"}

PRESETS: dict[str, dict[str, Any]] = {
    "paper": {
        "sparsities": (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9),
        "search": "exact",
        "backend": "sparsegpt",
        "criterion": "perplexity",
        "step_fraction": 0.2,
        "calibration": "c4",
        "num_samples": 128,
        "seq_len": 2048,
        "precision": "full",
    },
    "quick": {"step_fraction": 0.45, "repair_passes": 1, "seeded_rows": 16},
}


def flag_field(default: object, help: str, **flag: object) -> Any:
    """A field, with what `argparse` needs to make a flag of it."""
    return field(default=default, metadata={"help": help, **flag})


@dataclass(kw_only=True)
class LadderPruningConfig:
    """What to prune to, and how. Each field's `help` describes it; None means "choose for me"."""

    sparsities: Sequence[float | str] = flag_field(
        _DEFAULT_RUNGS, "the rungs, as fractions of the prunable weights or as patterns such as 2:4", nargs="+"
    )
    sizes: Sequence[str | int] | None = flag_field(
        None, "in place of sparsities: make a quantized rung that fits each size, such as 2.6bpw or 40MB", nargs="+"
    )
    allocation: str | type = flag_field("ladder", "how sparsity is shared among matrices", choices=ALLOCATIONS)
    search: str = flag_field(
        "fast",
        "for the ladder allocation: estimate each step's damage, or measure it",
        choices=("fast", "exact"),
    )
    backend: str | type = flag_field("fisher", "the rule that prunes one matrix", choices=BACKENDS)
    criterion: str | Callable[["PreTrainedModel"], float] = flag_field(
        "kl", "the damage that the search keeps low", choices=("kl", "perplexity")
    )
    greater_is_better: bool = False
    step_fraction: float | None = flag_field(
        None,
        "a candidate's size: a share of the matrix's survivors in fast search (0.3), of its weights in exact "
        "search (0.2)",
        type=float,
    )
    min_step: int = flag_field(1, "the fewest weights that a candidate removes", type=int)
    repair_passes: int | None = flag_field(
        None,
        "with fisher, the most passes of gradient steps that repair a rung (2 with fast search, and else 0)",
        type=int,
    )
    calibration: str = flag_field("self", "self, c4, wikitext2, a local file or a Hub data set id")
    text_column: str | None = flag_field(None, "the data set's column of text, messages or token ids")
    read_as: ReadAs = flag_field(None, READ_AS_HELP, nargs="+", metavar="NAME=PART")
    num_samples: int | None = flag_field(
        None,
        "calibration sequences (128 on a GPU; on a CPU, 96 if seeded_rows is left open, and else 32)",
        type=int,
    )
    seq_len: int | None = flag_field(None, "tokens in a calibration sequence (256 on a CPU, 1024 on a GPU)", type=int)
    seeded_rows: int | None = flag_field(
        None,
        "with fast search and kl, sequences that the model adds so that no kind of text is forgotten; 0 for none "
        "(a third as many as the calibration sequences, and more for a small set)",
        type=int,
    )
    batch_size: int | None = flag_field(None, "sequences in one forward pass (about 1024 tokens' worth)", type=int)
    seed: int = flag_field(0, "seeds every random choice", type=int)
    precision: str = flag_field(
        "auto", "auto takes some products in bfloat16 where the hardware has it", choices=("auto", "full")
    )
    target_modules: str | Sequence[str] | None = flag_field(
        None, "name endings of the modules to prune (every matrix in the decoder blocks)", nargs="+"
    )
    exclude_modules: str | Sequence[str] | None = flag_field(None, "name endings of modules to spare", nargs="+")
    #: `dataclasses.replace` passes this on with the fields. It tells those that were changed from those that were not.
    _before: InitVar[Mapping[str, Any] | None] = None

    def __new__(cls, **options: object) -> Self:
        known = [option.name for option in dataclasses.fields(cls)]
        for name in options.keys() - {*known, "_before"}:
            close = difflib.get_close_matches(name, known, 1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The options are {', '.join(known)}."
            raise LadderError(f"Unknown option {name!r}. {hint}")
        return super().__new__(cls)

    def __post_init__(self, before: Mapping[str, Any] | None) -> None:
        if before is not None:
            self._drop_what_is_replaced(before)
        if self.sizes is None:
            self._check_sparsities()
        else:
            self._check_sizes()
        self._check_choices()
        self._check_group()
        self._check_numbers()
        self._check_module_names()
        if not isinstance(self.calibration, str | os.PathLike) or not self.calibration:
            raise LadderError("calibration names a source. Pass data itself to apply_ladder as calibration_data.")
        self.calibration = os.fspath(self.calibration)
        self.read_as = self.field_parts or None
        vars(self)["_before"] = {
            "sparsities": self.sparsities,
            "sizes": self.sizes,
            "criterion_sets_direction": getattr(self.criterion, "greater_is_better", False),
        }

    @classmethod
    def paper(cls, **overrides: Any) -> Self:
        """The paper's settings: exact search with SparseGPT and perplexity, on 128 × 2,048 tokens of C4."""
        return cls(**overridden(PRESETS["paper"], overrides))

    @classmethod
    def quick(cls, **overrides: Any) -> Self:
        """The default method with longer strides: less time, a little more loss."""
        return cls(**overridden(PRESETS["quick"], overrides))

    def to_dict(self) -> dict[str, Any]:
        """The settings as JSON values. Of a user's own criterion, backend or allocation, only the name is kept."""
        settings = {option.name: getattr(self, option.name) for option in dataclasses.fields(self)}
        if callable(self.criterion):
            name = getattr(self.criterion, "__name__", type(self.criterion).__name__)
            settings["criterion"] = CALLABLE_PREFIX + name
        for option, given in self.own_classes.items():
            settings[option] = CUSTOM_PREFIX + given.__name__
        return json.loads(json.dumps(settings))

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, CONFIG_FILE).write_text(json.dumps(self.to_dict(), indent=2) + "\n", encoding="utf-8")

    @classmethod
    def from_pretrained(cls, source: str | os.PathLike[str], **overrides: Any) -> Self:
        """Read a JSON file, or the settings in a folder or Hub repo. Takes the Hub's download keywords too."""
        from hf_ladder.utils.hub_source import Source, without_download_options

        path = Path(source) if Path(source).is_file() else Source(source, **overrides).fetch(CONFIG_FILE)
        try:
            settings = dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise LadderError(f"{path} is not a JSON object of settings: {error}") from None
        if "remixed_rows" in settings:  # as format 1's families have it
            settings["seeded_rows"] = settings.pop("remixed_rows")
        if unknown := settings.keys() - {option.name for option in dataclasses.fields(cls)}:
            raise LadderError(
                f"{path} has the setting {min(unknown)!r}, which this hf-ladder does not know. Check its spelling, or "
                "upgrade if a newer version wrote the file."
            )
        return cls(**overridden(settings, without_download_options(overrides)))

    @property
    def rungs(self) -> tuple[float, ...]:
        """The `sparsities` as numbers. With `sizes`, there are none until a run has chosen them."""
        return tuple(self.named_rungs.values())

    @property
    def named_rungs(self) -> Rungs:
        """The same, each under the name that its rung will have."""
        names = {parse_sparsity(each): parse_rung(each) for each in self.sparsities}
        return {names[sparsity]: sparsity for sparsity in sorted(names)}

    @property
    def field_parts(self) -> dict[str, str]:
        return field_parts(self.read_as)

    @property
    def group(self) -> int | None:
        """The M of N:M patterns, if the rungs are such."""
        return next((pattern.group for pattern in map(parse_pattern, self.sparsities) if pattern), None)

    @property
    def own_classes(self) -> dict[str, type]:
        """The backend and the allocation, where they are the user's own."""
        return {option: value for option in OWN_CLASSES if isinstance(value := getattr(self, option), type)}

    @property
    def stride(self) -> float:
        """The `step_fraction` that a search uses."""
        return self.step_fraction or _DEFAULT_STEP[self.search]

    @property
    def allows_approximation(self) -> bool:
        """Whether passes may use bfloat16 products, and a sample of the vocabulary."""
        return self.precision == "auto" and not self.uses_exact_search

    @property
    def uses_fast_search(self) -> bool:
        return self.allocation == "ladder" and self.search == "fast"

    @property
    def uses_exact_search(self) -> bool:
        return self.allocation == "ladder" and self.search == "exact"

    @property
    def covers_all_text(self) -> bool:
        """Whether the model adds text of every kind. The paper's search and the baselines use theirs as they are."""
        return self.uses_fast_search and self.criterion == "kl"

    def _drop_what_is_replaced(self, before: Mapping[str, Any]) -> None:
        """New `sizes` take the place of old `sparsities`, and the reverse. A callable's direction goes with it."""
        has_old_sparsities = self.sparsities is before["sparsities"]
        if has_old_sparsities and (self.sizes is not None or before["sizes"] is not None):
            self.sparsities = _DEFAULT_RUNGS
        elif not has_old_sparsities and self.sizes is before["sizes"] and listed(self.sparsities):
            self.sizes = None
        if before["criterion_sets_direction"] and not callable(self.criterion):
            self.greater_is_better = False

    def _check_sparsities(self) -> None:
        given = listed(self.sparsities)
        if patterns := {pattern for pattern in map(parse_pattern, given) if pattern}:
            others = parse_sparsities([value for value in given if not parse_pattern(value)])
            if any(others) or len({pattern.group for pattern in patterns}) > 1:
                raise LadderError(
                    f"Patterns nest only with others of the same M, as 3:4, 2:4 and 1:4 do. These do not: {given}."
                )
            self.sparsities = (*others, *map(str, sorted(patterns, reverse=True)))
        else:
            self.sparsities = tuple(parse_sparsities(given))
        if not 1 <= len(self.sparsities) <= MAX_RUNGS:
            raise LadderError(f"sparsities needs 1 to {MAX_RUNGS} values, got {len(self.sparsities)}.")

    def _check_sizes(self) -> None:
        if self.sparsities is not _DEFAULT_RUNGS and listed(self.sparsities):
            raise LadderError(
                "Give sizes or sparsities, not both. To choose the sparsities, prune to them and then quantize."
            )
        self.sparsities = ()
        self.sizes = tuple(size.text for size in dict.fromkeys(map(parse_size, listed(self.sizes))))
        if not 1 <= len(self.sizes) <= _MAX_SIZES:
            raise LadderError(f"sizes needs 1 to {_MAX_SIZES} values, got {len(self.sizes)}.")

    def _check_group(self) -> None:
        if self.group and (self.allocation not in ("ladder", "uniform") or callable(self.criterion)):
            raise LadderError(
                "A pattern gives every matrix the same sparsity, so there is nothing for an allocation or a criterion "
                "to choose: leave them unset."
            )

    def _check_choices(self) -> None:
        for name in ("criterion", "backend", "allocation"):
            if str(value := getattr(self, name)).startswith((CALLABLE_PREFIX, CUSTOM_PREFIX)):
                raise LadderError(f"These settings used {value}, which is not saved: pass {name}= again.")
        if callable(self.criterion):
            if not self.uses_exact_search:
                raise LadderError("A callable criterion needs allocation='ladder' and search='exact'.")
            self.greater_is_better = getattr(self.criterion, "greater_is_better", self.greater_is_better)
        elif self.greater_is_better:
            raise LadderError(f"greater_is_better is for a callable criterion; lower {self.criterion} is better.")
        if self.seeded_rows and self.criterion != "kl":
            raise LadderError("seeded_rows needs criterion='kl': their own next tokens mean little.")
        for option in dataclasses.fields(self):
            value, choices = getattr(self, option.name), option.metadata.get("choices")
            is_own = option.name in self.own_classes or (option.name == "criterion" and callable(value))
            if choices and not is_own and not (isinstance(value, str) and value in choices):
                own = OWN_CLASSES.get(option.name)
                allowed = ", ".join(choices) + (f", or a subclass of hf_ladder.{own}" if own else "")
                raise LadderError(f"{option.name} must be one of {allowed}; got {value!r}.")

    def _check_numbers(self) -> None:
        least = {
            "min_step": 1,
            "seed": 0,
            "repair_passes": 0,
            "seeded_rows": 0,
            "num_samples": 1,
            "seq_len": 2,
            "batch_size": 1,
        }
        for option in dataclasses.fields(self):
            name, value, kind = option.name, getattr(self, option.name), option.metadata.get("type")
            if kind is None or (value is None and option.default is None):
                continue
            if kind is int and (isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least[name]):
                raise LadderError(f"{name} must be a whole number of at least {least[name]}, got {value!r}.")
            if kind is float and not (isinstance(value, Real) and 0 < float(value) <= 1):
                raise LadderError(f"{name} must lie in (0, 1], got {value!r}.")
            setattr(self, name, kind(value))

    def _check_module_names(self) -> None:
        for name in ("target_modules", "exclude_modules"):
            patterns = getattr(self, name)
            if isinstance(patterns, str):
                try:
                    re.compile(patterns)
                except re.error as error:
                    raise LadderError(f"{name}={patterns!r} is not a regular expression: {error}.") from None
            elif isinstance(patterns, list | tuple | set) and all(isinstance(item, str) for item in patterns):
                setattr(self, name, tuple(sorted(patterns)))
            elif patterns is not None:
                raise LadderError(f"{name} must be a regular expression or a list of names, got {patterns!r}.")


def overridden(settings: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Either of `sparsities` and `sizes` takes the place of both."""
    replaced = {"sparsities", "sizes"} if overrides.get("sizes") or "sparsities" in overrides else set()
    return {name: value for name, value in settings.items() if name not in replaced} | overrides


def field_parts(read_as: ReadAs) -> dict[str, str]:
    """The part that `read_as` gives each name. The names are in lower case, as those of the data are compared."""
    texts = [] if read_as is None else listed(read_as)
    pairs = read_as.items() if isinstance(read_as, Mapping) else (str(text).rpartition("=")[::2] for text in texts)
    parts = {str(name).strip().lower(): part for name, part in pairs}
    for name, part in parts.items():
        if not name or part not in _PARTS:
            raise LadderError(f"read_as takes NAME=PART, where PART is one of {', '.join(_PARTS)}; got {name}={part}.")
    return parts


def checked_bits(bits: object) -> float:
    if isinstance(bits, bool) or not isinstance(bits, Real) or not NARROWEST <= float(bits) <= WIDEST:
        raise LadderError(f"bits is the mean width of a survivor, a number from {NARROWEST} to {WIDEST}; got {bits!r}.")
    return float(bits)
