"""What this machine offers: vector instructions, caches, cores and a disk store."""
