"""Batch scripts as a pure function of their parameters, and the site profiles that shape them."""
