"""What runs programs: NumPy, generated code on the CPU, and the GPU engines."""
