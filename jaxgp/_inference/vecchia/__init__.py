"""The full-scale Vecchia approximation: inducing inputs, plus nearest neighbors for what they miss."""
