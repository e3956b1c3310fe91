"""Which evicted blocks a question needs: the retrieval heads, their index, the scores and the selection."""
