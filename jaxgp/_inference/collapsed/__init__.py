"""Inducing-point approximations in which the optimal q has a closed form."""
