"""Keeping a stretch of a graph's tensors with their channels last, between two Transposes.

TensorRT does not cancel two Transposes that have an activation between them, and each is a kernel.
"""

from __future__ import annotations

from autotune.rewrites.draft import Draft, Node, Tensor, is_a

_ELEMENTWISE = (
    *("Add", "Sub", "Mul", "Div", "Clip", "Relu", "LeakyRelu", "Elu", "Gelu", "Erf"),
    *("Sigmoid", "HardSigmoid", "HardSwish", "Softplus", "Mish", "Tanh"),
)


class ChannelsLast:
    """Keeps channels last from one rewritten node to the next. Give it the nodes in graph order.

    Each rewritten node is followed by a Transpose that puts the channels back. An elementwise node
    after it reads the tensor from before that Transpose, and gets a Transpose of its own. In the
    end, only those Transposes remain that another node or an output needs.
    """

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._exits: dict[str, Node] = {}
        """The Transposes that put the channels back, by the name of their result."""

    def enter(self, reader: Node, tensor: Tensor, rank: int) -> Tensor:
        """Return `tensor` with its channels last, for `reader`."""
        if tensor.name in self._exits:
            return self._exits[tensor.name].inputs[0]
        return self._draft.add_before(reader, "Transpose", tensor, perm=[0, *range(2, rank), 1])

    def leave(self, node: Node, rank: int) -> None:
        """Put the channels back in the result of `node`, which now has them last."""
        back = self._draft.add_after(node, "Transpose", perm=[0, rank - 1, *range(1, rank - 1)])
        self._exits[back.outputs[0].name] = back

    def carry_through(self, node: Node) -> None:
        """Keep channels last in an elementwise `node`, if each input but a scalar has them so."""
        shapes, exits = self._draft.shapes, self._exits
        arrays = [x.name for x in node.inputs if x.name and shapes.get(x.name) not in ((), (1,))]
        if not is_a(node, *_ELEMENTWISE) or not exits.keys() >= set(arrays):
            return
        ranks = {len(exits[name].attrs["perm"]) for name in arrays}
        if len(ranks) == 1:
            node.inputs = [exits[x.name].inputs[0] if x.name in exits else x for x in node.inputs]
            self.leave(node, *ranks)

    def finish(self) -> None:
        """Remove the closing Transposes whose results nothing needs."""
        for name, back in self._exits.items():
            if not back.outputs[0].outputs and name not in self._draft.kept:
                self._draft.remove(back)
