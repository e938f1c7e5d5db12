"""How many tokens to draft in each step. Start with `policy.py`.

`acceptance.py` and `costs.py` estimate, `planner.py` turns the estimates into lengths, `probing.py` keeps them fresh
while drafting is off, and `budget.py` fits the result into a step. `tests/engine/drafting/test_noisy_clock.py` shows
what each constant buys.
"""
