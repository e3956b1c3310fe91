"""Stateless tensor functions. Queries are [heads, queries, features]; keys and values [KV heads, keys, features]."""
