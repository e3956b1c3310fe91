"""From an index and a question to the parts of the text that answer it. Each step has a file."""
