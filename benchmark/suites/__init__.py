"""The tasks of LongBench, LongBench v2 and InfiniteBench: their files, rows and prompts."""
