"""Multi-query associative recall (Zoology, arXiv 2312.04927), beside its published figures (docs/recall.md)."""
