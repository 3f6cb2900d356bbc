"""LoRA on a mixture's stacked experts, as an update for each matrix in the base's files.

PEFT keeps the adapters of all E experts in A of shape (E * r, inputs) and B of shape (outputs, r * E).
"""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class ExpertPart:
    """Where a stored tensor lies in a stack of `count` experts."""

    count: int
    is_transposed: bool
    """Whether its matrices are stored as (inputs, outputs)."""
    expert: int | None = None
    """The one expert that it is a matrix of, or None if it is the whole stack."""
    outputs: range | None = None
    """The rows of that expert that it holds, where loading joins the gate and up projections."""

    def factors(self, a: Tensor, b: Tensor, expert: int) -> tuple[Tensor, Tensor]:
        """Returns views of one expert's A and B, of shapes (r, inputs) and (outputs, r)."""
        own_b = b.unflatten(1, (-1, self.count))[:, :, expert]
        if self.outputs is not None:
            own_b = own_b[self.outputs.start : self.outputs.stop]
        return a.unflatten(0, (self.count, -1))[expert], own_b
