"""One file for each model family, found by its `model_type`. `docs/families.md` says how to add one."""
