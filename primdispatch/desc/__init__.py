"""What is asked: frozen descriptors of memory, convolutions and attributes."""
