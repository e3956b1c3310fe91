"""Runs sequences through the stock decoder: the scheduler, the runner, admission and recovery."""
