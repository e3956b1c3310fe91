"""All that knows transformers: the patch, the cache, model families and loading."""
