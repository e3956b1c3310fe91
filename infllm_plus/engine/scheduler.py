"""Which sequences go through the model next. They take turns, so a long prefill holds others up for only a chunk."""

from infllm_plus.engine.batch import Part
from infllm_plus.engine.sequence import Output, Sequence
from infllm_plus.methods.step import Phase


class Scheduler:
    def __init__(self, most_tokens: int) -> None:
        self.most_tokens = most_tokens
        self.running: list[Sequence] = []
        self.suspects: set[Sequence] = set()  # They shared a pass that failed, so each runs its next chunk alone.

    def add(self, sequence: Sequence) -> None:
        if sequence.phase is not None and sequence not in self.running:
            self.running.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Stop running `sequence`. It keeps its place in its call, and goes on from there if it is added again."""
        self.running = [other for other in self.running if other is not sequence]
        self.suspects.discard(sequence)

    def searching(self) -> list[Sequence]:
        return [sequence for sequence in self.running if sequence.phase is Phase.SEARCH]

    def next_batch(self) -> list[Part]:
        """The next chunks of the sequences whose turn it is, up to `most_tokens`. It is empty if none has work."""
        batch: list[Part] = []
        tokens = 0
        for sequence in [own for own in self.running if own.phase not in (None, Phase.SEARCH)]:
            with sequence.failing_alone():
                chunk, inputs = sequence.next_chunk(self.most_tokens)
            if sequence.error is not None:
                continue
            if batch and (tokens + len(inputs) > self.most_tokens or self.suspects & {sequence, batch[0].sequence}):
                break
            if batch and inputs.ndim != batch[0].inputs.ndim:  # Ids cannot share a pass with embeddings.
                break
            batch.append(Part(sequence, chunk, inputs, slice(tokens, tokens + len(inputs))))
            tokens += len(inputs)
        taken = {part.sequence for part in batch}
        self.running.sort(key=lambda sequence: sequence in taken)  # They go to the back of the queue.
        self.suspects -= taken
        return batch

    def advance(self, outputs: list[Output]) -> None:
        for output in outputs:
            output.sequence.advance(output)
        self.running = [sequence for sequence in self.running if sequence.phase is not None]
