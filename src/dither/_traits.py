"""What the rest of dither may know of a method, in place of its name."""

from typing import Literal, NamedTuple


class Traits(NamedTuple):
    """A posterior's record keeps them, so a file can be judged without the method that made it."""

    name: str  # as in `fit(method=)`
    title: str  # for a reader
    gives: Literal["point", "density", "draws"]
    needs_loss: bool = False  # it accepts or rejects its moves by the loss on all the rows
    faster: str = ""  # the name of a method that explores the same posterior much faster

    @property
    def is_point(self) -> bool:
        return self.gives == "point"

    @property
    def is_density(self) -> bool:
        return self.gives == "density"

    @property
    def is_sampler(self) -> bool:
        return self.gives == "draws"
