"""Scoring predictions as the official programs do, and reporting the scores."""
