"""The operations. Each has its own problem, and the way to it from descriptors and from arrays."""
