"""Search and training speed, in turns with the fastest peers."""
