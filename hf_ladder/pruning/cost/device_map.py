"""How much of each GPU a device map may fill with the model, and leave what the run needs beside it."""

from collections.abc import Sequence

from hf_ladder.pruning.cost.memory import peak_memory, working_space
from hf_ladder.pruning.cost.workload import Workload
from hf_ladder.runtime.size import held_bytes


def room_for_weights(run: Workload, gpu_bytes: Sequence[int]) -> list[int] | None:
    """For each GPU, from a `run` that is planned for one. None if no device map would fit."""
    parts, model_bytes = peak_memory(run)[run.targets[0].device], held_bytes(run.model)
    block = [target for target in run.targets if target.block == run.targets[-1].block]
    fixed = parts["libraries"] + working_space(run, block)
    weights = parts["weights"]
    # The blocks' stores and activations, which are where the blocks run.
    running = parts.total() - parts["writing text"] - fixed - weights
    shares = [max(0, (size - fixed) / (weights + running)) for size in gpu_bytes]
    if sum(shares) >= 1:
        return [int(share * model_bytes) for share in shares]
    # Blocks that fit nowhere wait on the CPU, and run on the first GPU.
    shares[0] = (gpu_bytes[0] - fixed - (1 - sum(shares[1:])) * running) / weights
    # A device map keeps room there for its largest layer. With no room for a second, it would leave that GPU unused.
    largest = max(run.model.get_input_embeddings().weight.nbytes, sum(target.parameter.nbytes for target in block))
    return [int(share * model_bytes) for share in shares] if shares[0] * model_bytes > 2 * largest else None
