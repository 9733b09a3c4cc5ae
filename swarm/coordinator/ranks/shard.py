"""What each rank has, rank 0 included."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from swarm.checkpoint import trees
from swarm.coordinator.ranks.orders import Begin
from swarm.optim.inner import Builder
from swarm.optim.lbfgs import Lbfgs
from swarm.optim.outer import OuterMomentum
from swarm.optim.parts import for_parts
from swarm.optim.turn import Stepper
from swarm.parallel.group import Group
from swarm.sharding.part import Part


class Shard:
    def __init__(
        self,
        begin: Begin,
        group: Group,
        parts: dict[str, Part],
        master: dict[str, Tensor],
        builder: Callable[[], Builder | None],
    ) -> None:
        """`builder` gives Task.optimizer, and is called only if the run has one."""
        self.parts, self.master = parts, master
        self.optimizer: Stepper
        if begin.rule == "outer":
            self.optimizer = OuterMomentum(master)
        elif begin.rule == "lbfgs":
            self.optimizer = Lbfgs(master, begin.settings, begin.lbfgs_history, group.figures)
        else:
            own = builder() if begin.rule == "task" else None
            self.optimizer = for_parts(own, begin.settings, begin.shapes, parts, master)

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        held: dict[str, Tensor] = {}
        return trees.split_tree({"master": self.master, "optimizer": self.optimizer.state()}, held), held

    def load(self, tree: dict[str, Any], held: Mapping[str, Tensor], copy: bool) -> None:
        self.optimizer.load(trees.join_tree(tree, held, copy=copy))
