"""What a network that drafts has to offer."""

from torch import Tensor, nn

from hotloop.worker.batch import Batch
from hotloop.worker.models.base import Shape


class DraftModel(nn.Module):
    """It turns a state into logits, and that state and the token drawn into the next state.

    Its methods are captured in CUDA graphs, so they never read a tensor on the host. They may
    change the states that they are given, but not `hidden` or `auxiliary`.
    """

    state_size: int
    attention: Shape | None = None
    """If it has a KV cache of its own: its layers, which count from 0, and their heads."""
    reads_target = True
    """Whether `read` takes the target's hidden states. If so, `batch.ids` holds the token that
    follows each of them, and `batch.positions` their own positions."""
    taps: tuple[int, ...] = ()
    """The target's layers whose inputs are its auxiliary hidden states."""
    by_depth = False
    """Whether each depth has weights of its own."""

    def read(self, batch: Batch, hidden: Tensor | None, auxiliary: Tensor | None) -> Tensor:
        """The state for the first draft after each token: [tokens, state_size].

        hidden: [tokens, target's hidden_size], after its last norm. auxiliary: one such state
        for each tap, side by side. Without `attention`, it gets only each request's last token.
        """
        raise NotImplementedError

    def extend(self, depth: int, batch: Batch, states: Tensor) -> Tensor:
        """The states for draft number `depth` >= 1, after the drafts before it in `batch.ids`."""
        raise NotImplementedError

    def logits(self, depth: int, states: Tensor) -> Tensor:
        """float32 [tokens, target's vocab_size], contiguous, for draft number `depth` >= 0."""
        raise NotImplementedError
