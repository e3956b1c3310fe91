"""Running a model over the rows of a benchmark."""
