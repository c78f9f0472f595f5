"""The suite for GPs inside larger models."""


def run_embedding(harness):
    """An Adam step of a network with a variational head, and derivative observations, against GPyTorch."""
    for m in (128, 512):
        for framework in ("equinox", "nnx"):
            harness.compare_libraries(["GPyTorch"], task="network_step", framework=framework, n=1024, m=m, d=16)
    harness.compare_libraries(["GPyTorch"], task="derivative_gradient", n=500, m=1, d=5)
