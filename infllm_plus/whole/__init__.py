"""Questions about a whole text. Code runs a fixed plan, and the model only ever sees one short prompt at a time.

| File | Job |
|---|---|
| `routing.py`, `intent.py` | Whether a question needs the whole text, and which plan |
| `wording.py` | Parts of the patterns by which the plans take a request apart |
| `summary.py`, `listing.py`, `counting.py` | The plans |
| `mentions.py`, `records.py` | What a count can count |
| `kinds.py`, `labels.py` | Whether an item or a record is of the kind that was asked for |
| `reader.py` | Pieces, batches of prompts, progress, and what went unread |

`document/whole.py` turns a plan's result into an `Answer`.
"""
