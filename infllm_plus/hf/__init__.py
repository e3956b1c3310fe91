"""The adapter to transformers: the patch, forward(), generate(), the Cache and padding."""
