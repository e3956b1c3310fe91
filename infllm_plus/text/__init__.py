"""Between text and tokens: chat templates, tokenizing, and parsing replies. Nothing here runs a model."""
