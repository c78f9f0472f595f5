"""Minimization of any scalar loss over any pytree."""
