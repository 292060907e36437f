"""The CPU engine, with its compiler and the kernels that algorithms share."""
