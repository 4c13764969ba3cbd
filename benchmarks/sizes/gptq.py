"""llm-compressor's GPTQ, with a scale and a zero point for each group of inputs. It runs in that tool's environment."""

from collections.abc import Iterator

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier

from .. import protocol
from .trial import Row, Trial, block_layers

_SCALE_BITS = 16


def quantize(trial: Trial, settings: list[str]) -> Iterator[Row]:
    rows = trial.calibration_rows
    dataset = Dataset.from_dict({"input_ids": rows.tolist(), "attention_mask": torch.ones_like(rows).tolist()})
    for setting in settings:
        width, group = map(int, setting.split("/"))
        model, cost = trial.dense_model(), {}
        weights = {"num_bits": width, "symmetric": False, "strategy": "group", "group_size": group, "observer": "mse"}
        scheme = {"targets": list(block_layers(model)), "weights": weights}
        with protocol.cost(cost):
            oneshot(
                model=model,
                processor=trial.tokenizer,
                dataset=dataset,
                recipe=GPTQModifier(config_groups={"blocks": scheme}),
                num_calibration_samples=len(rows),
                max_seq_length=rows.shape[1],
                shuffle_calibration_samples=False,
            )
        # Its layers would round their weights again in every pass.
        plain = trial.dense_model()
        for name, layer in block_layers(plain).items():
            layer.weight.data.copy_(model.get_submodule(name).weight)
        bits = width + (_SCALE_BITS + width) / group
        yield {"setting": f"{width} bits, groups of {group}", "bits": bits, **cost, **trial.scores(plain)}
