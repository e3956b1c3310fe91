"""Byte arithmetic: what a job needs on each tier, by the functions that memory/ allocates with."""
