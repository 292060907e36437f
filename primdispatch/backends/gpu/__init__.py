"""The GPU source generator, its dialects, and the OpenCL and CUDA runtimes."""
