"""The built-in algorithms. Each is an `Algorithm`, as a user's would be."""
