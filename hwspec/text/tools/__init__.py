"""Tools as a prompt has them: what a request declares, how each model writes a call, and what a template is told."""
