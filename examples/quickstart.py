"""Fit a sparse GP to 20,000 noisy rows in raw units, and score it on new ones."""

import numpy as np

import jaxgp as gp

rng = np.random.default_rng(0)
hour, metres, irrelevant = rng.uniform(0, 24, 22_000), rng.uniform(0, 3000, 22_000), rng.normal(size=22_000)
inputs = np.column_stack([hour, metres, irrelevant])
kelvin = 288 - 6 * np.cos(2 * np.pi * (hour - 3) / 24) - 0.0065 * metres + rng.normal(0, 0.5, 22_000)
X, X_new, y, y_new = inputs[:20_000], inputs[20_000:], kelvin[:20_000], kelvin[20_000:]

model = gp.SparseGP.from_data(X, y, num_inducing=64)
result = gp.fit(model, X, y)
prediction = result.posterior.predict_y(X_new)

print(result)
print(f"\nTest RMSE {gp.metrics.rmse(prediction, y_new):.3f} K, against noise of 0.5 K.")
print(f"The 95% intervals hold {gp.metrics.coverage(prediction, y_new):.1%} of the test rows.")
