"""Generated recall tasks in the manner of RULER (Hsieh et al. 2024), and perplexity by position."""
