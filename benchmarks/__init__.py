"""Speed, memory and learning benchmarks. docs/benchmarks.md has the results."""
