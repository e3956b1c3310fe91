"""Real questions with labelled evidence, many to one reading of a text."""
