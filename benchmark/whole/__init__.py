"""Questions about a whole text, and the check of what an answer rests on."""
