"""The generated parts that algorithms share."""
