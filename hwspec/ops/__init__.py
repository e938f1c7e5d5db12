"""What a model computes with: `Ops`, the `Window` of a pass, the `Group` of ranks, and keyed noise."""
