"""The states of a hybrid model's recurrent layers in a batch that is being generated."""

from dataclasses import dataclass, field

from torch import Tensor, nn

from algorithms.models.recurrent.delta_net import Projected, State, empty_state, scan


@dataclass
class RecurrentStates:
    """Each recurrent layer's state after every prompt, and the copy that each of the prompt's sequences goes on from.

    As in the KV cache, a prompt has a "slot" and a sequence a "seat". A model without such layers leaves this empty.
    """

    shared: dict[nn.Module, State] = field(default_factory=dict)  # by slot
    own: dict[nn.Module, State] = field(default_factory=dict)  # by seat

    @property
    def bytes_per_sequence(self) -> int:
        """The bytes of one sequence's states in all layers."""
        return sum(part[0].nbytes for state in self.own.values() for part in state)

    def allocate(self, layer: nn.Module, slots: int, seats: int, like: Tensor) -> None:
        """Allocate a layer's states, on the device and in the precision of `like`, if it has none yet."""
        if layer not in self.shared:
            self.shared[layer] = empty_state(layer, slots, like)
            self.own[layer] = empty_state(layer, seats, like)

    def keep(self, layer: nn.Module, slots: Tensor, state: State) -> None:
        """Store a layer's states after the prompts of these slots."""
        for stored, new in zip(self.shared[layer], state, strict=True):
            stored[slots] = new

    def fork(self, slots: Tensor, seats: Tensor) -> None:
        """Start the sequences in `seats` from the states of their prompts, which are in `slots`."""
        for layer, own in self.own.items():
            for target, source in zip(own, self.shared[layer], strict=True):
                target[seats] = source[slots]

    def move(self, sources: Tensor, targets: Tensor) -> None:
        """Copy the states of the sequences in the seats `sources` to the seats `targets`."""
        for own in self.own.values():
            for part in own:
                part[targets] = part[sources]

    def step(self, layer: nn.Module, inputs: Projected) -> Tensor:
        """Advance the sequences of the first seats by a token each. Inputs and outputs are [1, sequences, ...]."""
        state = State(*(part[: inputs.mixed.size(1)] for part in self.own[layer]))
        outputs, matrix, read = scan(layer, Projected(*(part.transpose(0, 1) for part in inputs)), state)
        state.matrix.copy_(matrix)
        state.window.copy_(read[:, 1:])
        return outputs.transpose(0, 1)
