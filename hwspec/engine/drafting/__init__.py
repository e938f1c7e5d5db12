"""How many tokens to draft in each step. `policy.py` is the place to start."""
