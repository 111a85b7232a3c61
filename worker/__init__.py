"""One device: the model, its KV cache, the request state and the sampler."""
