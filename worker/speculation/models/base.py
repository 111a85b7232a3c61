"""What a network that drafts has to offer."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from hotloop.protocol.errors import ConfigError
from hotloop.worker import weights
from hotloop.worker.batch import Batch
from hotloop.worker.models.base import CausalLM, Shape
from hotloop.worker.models.layers import Linear, Loadable
from hotloop.worker.models.moe import Experts
from hotloop.worker.models.slots import Slot
from hotloop.worker.tensor_files import Stored

Tensors = dict[str, Stored]


def product_bytes(*parts: nn.Module) -> int:
    """The weights that one token's pass through these reads. Embeddings are only looked up."""
    modules = [module for part in parts for module in part.modules()]
    experts = sum(module.token_bytes for module in modules if isinstance(module, Experts))
    return experts + sum(module.weight.nbytes for module in modules if isinstance(module, Linear))


class Source(NamedTuple):
    """What a drafter is built from, on the meta device."""

    hf_config: dict[str, Any]
    tensors: Tensors
    """They decide what config.json leaves open. Empty if the weights are to be drawn."""
    target: CausalLM
    """Keep its methods, never its modules: those would be given new memory with the drafter's."""
    drafts: int
    context: int

    def check_hidden_size(self, size: int) -> None:
        if size != self.target.shape.hidden_size:
            raise ConfigError(
                f"it reads hidden states of size {size}, but the target's hidden size is "
                f"{self.target.shape.hidden_size}; it was trained for another model"
            )

    def check_heads(self, heads: int) -> None:
        if self.drafts > heads:
            raise ConfigError(
                f"num_speculative_tokens={self.drafts} is more than its {heads} heads, "
                "each of which drafts one token"
            )


class DraftModel(nn.Module):
    """It turns a state into logits, and that state and the token drawn into the next state.

    Its methods are captured in CUDA graphs, so they never read a tensor on the host. Only
    `extend` may change what it is given.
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
    borrows_head = False
    """Whether its logits come from the target's head."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList()
        """Its decoder layers, if it has any, which may be quantized as the target's are."""

    def slots(self) -> list[Slot]:
        return [s for part in self.modules() if isinstance(part, Loadable) for s in part.slots()]

    def draft_bytes(self) -> int:
        """Of its own weights, those that one draft reads."""
        return product_bytes(self)

    def load(self, tensors: Tensors) -> None:
        """Read every weight. A method first takes out the tensors that are not weights of its."""
        weights.load_slots(self.slots(), tensors)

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
