"""Precision, compilation, the device policy and other support that is independent of GP code."""
