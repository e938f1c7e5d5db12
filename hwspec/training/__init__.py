"""Training an EAGLE-3 head for a target. `docs/train-head.md` describes the method and the files."""
