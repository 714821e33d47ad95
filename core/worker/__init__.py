"""One pass on the device: the model, the sampler and the verifier."""
