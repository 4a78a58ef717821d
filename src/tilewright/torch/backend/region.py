"""The nodes after a product that its kernel could compute, and the places at which that is worth cutting short."""

from collections.abc import Iterator, Sequence

from torch.fx import Node

from tilewright.torch.backend import pointwise
from tilewright.torch.backend.frame import Frame, Sources
from tilewright.torch.backend.nodes import (
    RESHAPES,
    hints,
    is_contiguous,
    is_returned,
    is_tensor,
    may_precede,
    origin,
    same_shape,
    value,
)
from tilewright.torch.backend.products import Product
from tilewright.torch.backend.reductions import Reduction, axes_of, reduction_at
from tilewright.torch.backend.traffic import Consumers, Traffic

_MOST_MEMBERS = 96


class Region:
    """The kernel takes the first product's place, so all that it reads must be able to come before. That rules out
    cycles, keeps the order of the graph's costly work, and gives a sum of products to the last of them."""

    def __init__(self, products: Sequence[Product], sources: Sources) -> None:
        """Two products are one gated kernel."""
        self.products, self.frame = products, Frame(products[0], sources)
        self.consumers = Consumers([each.node for each in products])
        self.members = dict.fromkeys(each.node for each in products)
        self.reductions: dict[Node, Reduction] = {}
        for node in self.consumers.nodes:
            if len(self.members) < _MOST_MEMBERS and node not in self.members:
                self._admit(node)

    def _admit(self, node: Node) -> None:
        first = self.products[0]
        # Annotations say such things as which stream runs a node.
        if not is_tensor(node) or node.meta.get("custom") != first.node.meta.get("custom"):
            return
        if reduction := reduction_at(node):
            if reduction.shift and self._is_whole(exponentials := node.args[0]):  # Then a plain sum will do.
                reduction = Reduction("sum", exponentials, axes_of(node))
            if self._can_reduce(node, reduction):
                self.members[node], self.reductions[node] = None, reduction
        elif self.frame.holds(value(node).shape) and is_contiguous(value(node)) and self._can_compute(node):
            self.members[node] = None

    def _is_whole(self, node: Node) -> bool:
        """Whether it is a member that has every element."""
        return node in self.members and node not in self.reductions

    def _can_compute(self, node: Node) -> bool:
        if node.target in RESHAPES:
            return self._is_whole(node.args[0])
        return pointwise.is_translatable(node, self.products[0].result) and all(
            self._is_whole(each) and same_shape(value(each).shape, value(node).shape)
            if each in self.consumers.nodes
            else may_precede(each, self.products[0].node)
            for each in node.all_input_nodes
        )

    def _can_reduce(self, node: Node, reduction: Reduction) -> bool:
        if not self._is_whole(reduction.source) or not value(reduction.source).is_floating_point():
            return False
        is_float = value(node).is_floating_point() and pointwise.fits(node, self.products[0].result)
        if not (is_float or reduction.op.startswith("arg")):
            return False
        if not self.frame.knows(value(node).shape) or (reduction.shift and self._may_be_masked(reduction)):
            return False
        covered = self.frame.whole_groups(reduction.axes, value(reduction.source).shape)
        return covered is not None and any(covered[-2:]) and is_contiguous(value(node))

    def _may_be_masked(self, reduction: Reduction) -> bool:
        """Whether an operand differs from row to row. If it set a whole row to -1e30, the log-sum-exp would be no
        different from the maximum, and the sum could not be found from the two."""
        steps = [each for each in self.members if self._is_whole(each) and not reduction.source < each]
        operands = [each for step in steps[len(self.products) :] for each in step.all_input_nodes]
        operands += [each for product in self.products for each in product.addends]
        operands = [each for each in operands if is_tensor(each) and each not in self.members]
        return any(size > 1 for each in operands for size in hints(value(each).shape[:-1]))

    def cuts(self) -> Iterator[Traffic]:
        """The products alone, and then each longer run of members that leaves Inductor less to move."""
        members, least = list(self.members), None
        for count in range(len(self.products), len(members) + 1):
            traffic = self.consumers.traffic(set(members[:count]), self.reductions)
            if least is None or traffic.moved_bytes < least:
                least = traffic.moved_bytes
                yield traffic

    def is_connected(self, cut: Traffic) -> bool:
        """Whether its products meet. Two that do not are better apart."""
        behind = {each.node: {each.node} for each in self.products}
        for node in list(self.members)[len(self.products) :]:
            inputs = [self.reductions[node].source] if node in self.reductions else node.all_input_nodes
            behind[node] = {root for each in inputs for root in behind.get(each, ())}
        return any(len(behind[each]) == len(self.products) for each in cut.results)

    @property
    def has_saved_extreme(self) -> bool:
        """The backward pass of a maximum looks for it among values that it computes again from saved ones. With other
        roundings than the forward pass had, it would find none. The product itself is never computed again."""
        extremes = [each for each in map(reduction_at, self.consumers.nodes) if each and each.op in ("max", "min")]
        has_extreme = any(origin(each.source) not in (x.node for x in self.products) for each in extremes)
        return has_extreme and any(is_returned(each) for each in self.members if self._is_whole(each))
