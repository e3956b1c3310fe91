"""Questions with labelled evidence, in the forms of SQuAD, HotpotQA and MuSiQue. See docs/benchmarks.md."""
