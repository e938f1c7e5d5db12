"""This checkout against another one, such as the last release."""
