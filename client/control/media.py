"""The control call about the encoder's cache."""

from hotloop.client.control.base import Steps, control
from hotloop.protocol.media import ResetMediaCache


class MediaCalls:
    @control
    def reset_mm_cache(self) -> Steps[None]:
        """Forget the encoder's outputs. Cached prefixes stay, and running requests go on."""
        yield ResetMediaCache()
