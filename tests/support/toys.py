"""Methods of a user's own, which need nothing but the public names."""

from hf_ladder import Allocation, Backend, FixedAllocation


class Largest(Backend):
    def prune(self, weight, mask, select, inputs, outputs):
        return weight, select(-weight.abs(), mask)


class BrainDamage(Backend):
    input_statistic = "diagonal"

    def prune(self, weight, mask, select, inputs, outputs):
        return weight, select(weight.square() * inputs["hessian"], mask)


class LaterIsSparser(FixedAllocation):
    def offsets(self, blocks):
        return [0.16 * target.block for target in self.pruning.targets]


class InTurn(Allocation):
    """Each rung takes half of the next few matrices."""

    saved = ("turn",)
    turn = 0

    def advance(self, budget):
        masks = self.pruning.masks
        while masks.masked < budget:
            target = masks.targets[self.turn % len(masks.targets)]
            self.turn += 1
            yield from self.pruning.remove_by_block({target: min(budget - masks.masked, masks.survivors(target) // 2)})
