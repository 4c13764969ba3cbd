"""A rung of about 2.1 bits with random weights and random codes. Its layout is a real rung's, so its speed is too."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig

from hf_ladder import LadderPruningConfig, apply_ladder
from hf_ladder.attachment import attached
from hf_ladder.family.builder import FamilyBuilder
from hf_ladder.family.quantized import Quantized
from hf_ladder.models.targets import find_ends, find_targets
from hf_ladder.utils.tensor_store import Workspace

#: About as in SmolLM2's rung of 2.06 bits.
SPARSITY, EXACT_SHARE, WIDTHS, END_WIDTH = 0.6, 0.001, (3, 3, 2), 4


def make_family(config: PreTrainedConfig, folder: Path, device: str = "cpu") -> None:
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config)
    settings = LadderPruningConfig(sparsities=[SPARSITY], allocation="uniform", backend="magnitude")
    apply_ladder(model, settings, torch.randint(config.vocab_size, (1, 16)))
    attachment, masks = attached(model), model.ladder.masks()
    builder = FamilyBuilder(attachment.family.shapes, attachment.family.rungs, Workspace().host_store)
    for index, target in enumerate(each for each in find_targets(model) if each.name in masks):
        mask = masks[target.name].view(target.stack_shape)
        with torch.device(device):
            codes = random_codes(mask.to(device), WIDTHS[index % len(WIDTHS)], EXACT_SHARE)
        builder.add_quantized(SPARSITY, target.name, codes)
    for end in find_ends(model):
        everywhere = torch.ones(end.stack_shape, dtype=torch.bool)
        builder.add_quantized(SPARSITY, end.name, random_codes(everywhere, END_WIDTH, 0))
    attachment.replace_family(builder.build(model.device), attachment.current_report(), {})
    model.ladder.save_pretrained(folder)


def random_codes(mask: torch.Tensor, width: int, exact_share: float) -> Quantized:
    places = torch.randint(mask.numel(), (round(exact_share * mask.numel()),)).unique()
    places = places[mask.flatten()[places]]
    return Quantized(
        mask=mask,
        codes=torch.randint(2**width, mask.shape, dtype=torch.uint8) * mask,
        levels=torch.linspace(-127, 127, 2**width).round().to(torch.int8),
        row_scales=torch.full(mask.shape[:2], 3e-4).bfloat16(),
        column_scales=(torch.rand(mask.shape[::2]) + 0.5).bfloat16(),
        exact_places=places.int(),
        exact_values=(torch.randn(len(places)) / 10).bfloat16(),
    )
