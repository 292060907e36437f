"""What users call: memory, primitives, plans and one-call functions."""
