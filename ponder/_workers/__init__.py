"""Starting, calling and restarting worker processes and Ray actors."""
