"""Which stored tensors are weights, what they are called, and which are tied."""
