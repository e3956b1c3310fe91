"""The one place that knows what earlier releases stored. The rest of the code sees only the current form.

The files on disk are never changed. `tests/data/release-*` holds samples that each release wrote.
"""
