"""The one step: propose, score, accept. `runner.py` is the place to start."""
