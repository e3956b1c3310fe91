"""Checkpoints that ship their own modelling code, opened in transformers' native classes instead.

That code is wrong or fails on current transformers. Nothing here registers anything in transformers.
"""
