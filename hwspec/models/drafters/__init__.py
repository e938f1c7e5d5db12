"""Networks that only draft, and the layouts that they are published in."""
