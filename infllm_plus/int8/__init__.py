"""Linear layers with 8-bit weights and 8-bit inputs, for a CPU. docs/loading.md says how they work."""
