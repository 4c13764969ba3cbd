"""What the tests of distillation share, on one process and on two."""

import copy

import torch
from transformers import TrainerCallback

from hf_ladder import LadderDistillationArguments, LadderDistiller
from tests.support.tiny import DEVICE, QUICK, make_model, prune

#: With these, an update is the gradient of the plain mean over all the rungs.
PLAIN = {
    "keep_best": False,
    "rungs_per_step": 0,
    "rung_weights": "equal",
    "per_rung_vectors": False,
    "max_grad_norm": 0,
}


def arguments(folder, **settings):
    quiet = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": DEVICE == "cpu", "max_steps": 12}
    return LadderDistillationArguments(str(folder), **quiet | {"learning_rate": 3e-3} | settings)


def own_text(model, count=48, length=12):
    """Samples from the model, on which being closer to it means a lower loss."""
    generator, sequences = torch.Generator().manual_seed(1), torch.ones(count, 1, dtype=torch.long)
    with torch.no_grad():
        for _ in range(length - 1):
            chances = model(sequences.to(model.device)).logits[:, -1].float().softmax(-1).cpu()
            sequences = torch.cat([sequences, torch.multinomial(chances, 1, generator=generator)], 1)
    return sequences


def sharp_model(architecture="llama", dtype=torch.float32, **overrides):
    """Its predictions are confident enough for pruning to cost a clear amount."""
    model = make_model(architecture, dtype, **overrides)
    model.get_output_embeddings().weight.data *= 4
    return model


def distil(model, teacher, data, folder, callbacks=None, resume=None, **settings):
    distiller = LadderDistiller(model, teacher, arguments(folder, **settings), data, callbacks=callbacks)
    distiller.train(resume)
    return distiller


def prepared(data, folder, tokenizer=None, teacher=None, validation=None, **settings):
    """The token ids that a distillation would train on, and those that it would validate on."""
    teacher = teacher or make_model()
    model = prune(copy.deepcopy(teacher), **QUICK)
    plan = LadderDistiller(model, teacher, arguments(folder, **settings), data, validation, tokenizer).plan
    plan.complete_data()
    return plan.data.training.ids, plan.data.validation.ids


class FirstGradient(TrainerCallback):
    gradients = None

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        if self.gradients is None:
            own = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
            self.gradients = {
                name.replace("_checkpoint_wrapped_module.", ""): getattr(grad, "full_tensor", grad.clone)()
                for name, grad in own.items()
            }


def expected_gradient(start, teacher, masks, sequences, temperature):
    """Of T² times the mean KL over tokens and masks, with a fresh masked copy of the model for each mask."""
    total = {name: torch.zeros_like(parameter) for name, parameter in start.named_parameters()}
    wanted = (teacher(sequences.to(teacher.device)).logits.detach() / temperature).log_softmax(-1)
    for kept in masks:
        student = copy.deepcopy(start).requires_grad_()
        for name, mask in kept.items():
            student.get_parameter(name).data *= mask.to(student.device)
        got = (student(sequences.to(student.device)).logits / temperature).log_softmax(-1)
        (temperature**2 * (wanted.exp() * (wanted - got)).sum(-1).mean()).backward()
        for name, parameter in student.named_parameters():
            total[name] += parameter.grad * kept.get(name, torch.tensor(True)).to(student.device) / len(masks)
    return total


def assert_gradients_match(found, expected, names):
    assert set(names) <= found.keys()
    for name, gradient in found.items():
        torch.testing.assert_close(gradient, expected[name], rtol=1e-3, atol=2e-6, msg=name)


KINDS = {"per_rung": {"backend": "sparsegpt"}, "shared": {"backend": "magnitude"}}


def family(kind="per_rung", model=None, **settings):
    return prune(sharp_model() if model is None else model, **{"allocation": "uniform"} | KINDS[kind] | settings)
