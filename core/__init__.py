"""The engine core: the busy loop, the scheduler and the KV block manager."""
