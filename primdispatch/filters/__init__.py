"""What `ndimage` and `signal` share: they describe primitives, and combine their results."""
