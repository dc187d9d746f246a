"""Where one tensor's mean and draw lie, and which of the two its parameter shows.

The parameter's own memory keeps the mean, and the parameter points to a second buffer while it shows a draw.
So a swap copies nothing, and whatever shares that memory, such as a `state_dict()`, never sees a draw.
"""

import torch
from torch import Tensor

from dither._optim._parameter_state import ParameterState, layout_of


class Holder:
    def __init__(self, param: ParameterState) -> None:
        self.param = param
        self.version: int | None = None  # the parameter's, when it last showed the draw in the buffer
        self.points_away = False
        self.draw = torch.empty(0)  # `parameter.weights()` as it is under a draw
        self._own = self._buffer = torch.empty(0)
        self._shared_mean: Tensor | None = None

    @property
    def is_touched(self) -> bool:
        return self.param.tensor._version != self.version

    @property
    def is_laid_out(self) -> bool:
        """Whether the parameter is where it was before the last draw, and is the state's mean."""
        return self.param.state["mean"] is self._shared_mean and self.param.tensor.is_set_to(self._own)

    def read_mean(self, *, share: bool) -> None:
        """From the parameter into the state. With `share` the two may be the same memory."""
        if share and self.is_laid_out:
            return
        weights, state = self.param.weights().data, self.param.state
        if "master" in state:
            self.param.take_edits(state["mean"])
        elif share and self._can_point_away():
            state["mean"] = self._shared_mean = weights
            self._own = torch.empty(0)
        elif state["mean"] is self._shared_mean:
            state["mean"], self._shared_mean = weights.clone(), None
        else:
            state["mean"].copy_(weights)

    def make_room(self, *, share: bool) -> None:
        """Saves the mean, so that a draw can be written to `draw`."""
        parameter = self.param.tensor
        if share and self.is_laid_out:
            parameter.data, self.points_away = self._buffer, True
            return
        self.read_mean(share=share)
        if share and self._can_point_away():
            own = self._own = parameter.data
            if layout_of(self._buffer) != layout_of(own):
                self._buffer, self.version = own.new_empty_strided(own.shape, own.stride()), None
            parameter.data, self.points_away = self._buffer, True
        else:
            self._own = self._buffer = torch.empty(0)
        self.draw = self.param.weights().data

    def show_mean(self, *, moved: bool) -> bool:
        """`moved` is whether a step was taken under this draw. Says whether the draw was overwritten."""
        param, pointed_away, self.points_away = self.param, self.points_away, False
        if pointed_away:
            parameter = param.tensor
            if not parameter.is_set_to(self._buffer) and layout_of(parameter) != layout_of(self._own):
                # The model was moved or converted meanwhile.
                self._own = torch.empty_like(parameter.data).copy_(self._own)
                self._shared_mean, self.version, moved = None, None, True
            parameter.data = self._own
        if moved or not pointed_away:
            param.weights()
            if param.state["mean"] is not self._shared_mean:
                param.write(param.state["mean"])
        return not pointed_away

    def _can_point_away(self) -> bool:
        """FSDP keeps views of its shards, and cuDNN wants a recurrent layer's weights in one block."""
        parameter = self.param.tensor
        return not self.param.is_shard and (
            parameter.is_cpu or parameter.untyped_storage().nbytes() == parameter.nbytes
        )
