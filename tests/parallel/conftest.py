"""Quick shutdowns, and discarded memory that cannot pass for weights."""

from tests.drafters.conftest import quick_collections
from tests.live.conftest import poisoned

__all__ = ["poisoned", "quick_collections"]
