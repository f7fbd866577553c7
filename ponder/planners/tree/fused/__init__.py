"""The fused route: a move's whole search in one kernel, on CPU threads or on a GPU."""
