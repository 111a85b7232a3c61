"""Control calls, each written once for the blocking and the async clients."""
