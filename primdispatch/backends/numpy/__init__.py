"""The NumPy parts that executors share."""
