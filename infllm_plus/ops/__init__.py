"""Stateless tensor functions. Queries are [heads, queries, head_dim]; keys and values [KV heads, keys, head_dim]."""
