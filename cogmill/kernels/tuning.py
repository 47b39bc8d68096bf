"""How the Triton kernels are launched. The best settings differ by card, and `cogmill warm --tune` finds them.

None of them may change a bit of any result, or the noise of a timing would change a seed's tokens between starts and
between replicas. So whatever sets the order of a sum is not here: how a product's inputs are split, the parts of
attention, and a norm's blocks and warps.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self


@dataclass(frozen=True)
class Tile:
    """The share of a product that one program takes, and the resources that it gets."""

    height: int  # rows
    width: int  # outputs
    warps: int = 4
    stages: int = 3


@dataclass(frozen=True)
class Tuning:
    dependent_launch: bool = True  # from Hopper on, a kernel starts while the one before it ends
    shrink_beside: bool = True  # in a graph, an adapter's first product runs beside the base's
    synchronous: bool = False  # the host waits for each kernel, which gives the check at start a run with no overlap

    # A tile that is not given follows from the card and the matrix.
    step_tiles: Mapping[int, Tile] = field(default_factory=dict)  # of a decode step's packed products, by their height
    prompt_tiles: Mapping[int, Tile] = field(default_factory=dict)  # of a short prompt's products, by its padded rows
    dense_tile: Tile | None = None  # of a long prompt's products

    dense_rows: int = 384  # from here on, unpacking a matrix once costs less than unpacking it for every 64 rows
    kept_rows: int = 384  # from here on, a prompt reads the dequantized copy of a matrix that has one
    fills_card: bool = True  # a long prompt takes smaller tiles where large ones would leave multiprocessors idle
    gate_in_product: bool = True  # a long prompt's activation is the last part of its gate and up product
    tensor_memory_access: bool = False  # from Hopper on, a long prompt's tiles are fetched by TMA

    attention_programs: int = 8  # for each multiprocessor, in a decode step
    attention_stages: int | None = None  # of the loop over pages, which is not pipelined without them

    def without_overlap(self) -> Self:
        """These settings, but each kernel starts only when the one before it has ended."""
        return replace(self, dependent_launch=False, shrink_beside=False)

    def plain(self) -> "Tuning":
        """The settings with the fewest forms of each kernel, and with as much overlap as these."""
        return Tuning(self.dependent_launch, self.shrink_beside, fills_card=False, gate_in_product=False)

    def for_another_model(self) -> "Tuning":
        """These settings, less those that were chosen for one model's shapes."""
        return Tuning(self.dependent_launch, self.shrink_beside, self.synchronous)


UNTUNED = Tuning()
