import functools

import gpytorch
import torch
from embedding_problems import LEARNING_RATE, TOTAL_ROW_COUNT, make_derivative_problem, make_network_problem
from gpytorch import kernels
from problems import (
    ADAM_STEP_COUNT,
    JITTER,
    JOINT_ROW_COUNT,
    NOISE_VARIANCE,
    SAMPLE_COUNT,
    initialize_peer_parameters,
    make_problem,
    make_test_inputs,
    measure_fit_predict,
)
from protocol import Operation, run_worker

torch.set_default_dtype(torch.float64)
torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")


class ZeroMeanPrior:
    def forward(self, X):
        return gpytorch.distributions.MultivariateNormal(torch.zeros(len(X)), self.kernel(X))


class Exact(ZeroMeanPrior, gpytorch.models.ExactGP):
    pass


class Variational(ZeroMeanPrior, gpytorch.models.ApproximateGP):
    def __init__(self, Z):
        q = gpytorch.variational.CholeskyVariationalDistribution(len(Z), mean_init_std=0)
        super().__init__(gpytorch.variational.VariationalStrategy(self, Z, q, jitter_val=JITTER))


class ExactWithDerivatives(gpytorch.models.ExactGP):
    def forward(self, X):
        return gpytorch.distributions.MultitaskMultivariateNormal(torch.zeros(len(X), X.shape[1] + 1), self.kernel(X))


KERNELS = {
    "RBF": kernels.RBFKernel,
    "Matern12": functools.partial(kernels.MaternKernel, 0.5),
    "Matern32": functools.partial(kernels.MaternKernel, 1.5),
    "Matern52": functools.partial(kernels.MaternKernel, 2.5),
    "RationalQuadratic": lambda **options: kernels.RQKernel(**options).initialize(alpha=1.0),
}


def build_model(case, problem=None):
    """Return the model and a function that evaluates its objective. `problem` defaults to `make_problem(case)`."""
    X, y, Z, lengthscales = map(torch.tensor, problem or make_problem(case))
    likelihood = gpytorch.likelihoods.GaussianLikelihood().initialize(noise=NOISE_VARIANCE)
    if case.model == "probit":
        likelihood, y = gpytorch.likelihoods.BernoulliLikelihood(), 1.0 * (y > 0)
    kernel = kernels.ScaleKernel(KERNELS[case.kernel](ard_num_dims=case.d).initialize(lengthscale=lengthscales))
    kernel.outputscale = 1.0
    variational = case.model in ("SVGP", "probit")
    model = Variational(Z) if variational else Exact(X, y, likelihood)
    model.kernel = kernels.InducingPointKernel(kernel, Z, likelihood) if case.model == "VFE" else kernel
    mlls = gpytorch.mlls
    objective = (
        mlls.VariationalELBO(likelihood, model, len(y))
        if variational
        else mlls.ExactMarginalLogLikelihood(likelihood, model)
    )
    return model, lambda: objective(model(X), y) * len(y)


def synchronize_device(result):
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return result


def is_supported(case):
    return case.kernel in KERNELS and case.model != "FITC" and not case.model_count


def prepare_objective(case):
    if not is_supported(case):
        return None
    _, objective = build_model(case)
    return Operation(torch.no_grad()(lambda: objective().item()), lambda value: [value])


def prepare_gradient(case):
    if not is_supported(case):
        return None
    model, objective = build_model(case)

    def run():
        model.zero_grad()
        with gpytorch.settings.fast_computations(False, False, False) if case.model == "exact" else torch.enable_grad():
            value = objective()
            value.backward()
        return synchronize_device(value)

    def summarize(value):
        return [value.item()] + ([model.kernel.inducing_points.grad.norm().item()] if case.model == "VFE" else [])

    return Operation(run, summarize)


def populate_caches(model, case):
    # VFE applies the diagonal correction to test variances only, so disable it for the cached training covariance.
    with torch.no_grad(), gpytorch.settings.sgpr_diagonal_correction(False):
        return model.train().eval()(torch.zeros(1, case.d)).variance.item()


def prepare_fit(case):
    model, objective = build_model(case)
    adam = torch.optim.Adam(model.parameters(), 0.01)

    def run():
        model.train()
        for _ in range(ADAM_STEP_COUNT):
            adam.zero_grad()
            (-objective()).backward()
            adam.step()
        populate_caches(model, case)

    return Operation(run)


def prepare_condition(case):
    model, _ = build_model(case)
    return Operation(lambda: populate_caches(model, case))


def make_posterior_operation(
    case, function, row_count=None, summarize=lambda arrays: [array.mean().item() for array in arrays]
):
    model, X = build_model(case)[0], torch.tensor(make_test_inputs(case)[:row_count])
    populate_caches(model, case)
    return Operation(torch.no_grad()(lambda: synchronize_device(function(model(X)))), summarize)


def prepare_predict(case):
    return make_posterior_operation(case, lambda prediction: [prediction.mean, prediction.variance])


def prepare_mean(case):
    operation = make_posterior_operation(case, lambda prediction: [prediction.mean])

    def run():
        with gpytorch.settings.skip_posterior_variances():
            return operation.run()

    return operation._replace(run=run)


def prepare_covariance(case):
    return make_posterior_operation(case, lambda prediction: [prediction.covariance_matrix], JOINT_ROW_COUNT)


def prepare_sample(case):
    return make_posterior_operation(
        case, lambda prediction: prediction.sample(torch.Size([SAMPLE_COUNT])), JOINT_ROW_COUNT, lambda _: []
    )


def run_fit_predict(case):
    """Fit SGPR with a Matérn-5/2 kernel on standardized data, for at most `case.peer_iteration_count` L-BFGS steps."""

    def fit_model(X, y):
        case.model, case.kernel, case.d = "VFE", "Matern52", X.shape[1]
        model, objective = build_model(case, (X, y, *initialize_peer_parameters(X, case.m)))
        lbfgs = torch.optim.LBFGS(
            model.parameters(), max_iter=case.peer_iteration_count, history_size=10, line_search_fn="strong_wolfe"
        )

        def compute_loss():
            lbfgs.zero_grad()
            loss = -objective()
            loss.backward()
            return loss

        @torch.no_grad()
        def predict(X_test):
            prediction = model.likelihood(model(torch.tensor(X_test)))
            return prediction.mean.cpu(), prediction.variance.cpu()

        lbfgs.step(compute_loss)
        populate_caches(model, case)
        return predict

    return measure_fit_predict(case, fit_model, standardize=True)


def prepare_network_step(case):
    """Deep kernel learning: a float32 network, and a float64 variational GP on its features."""
    X, y, weights, Z, q_mean = make_network_problem(case)
    X, y, Z, q_mean = map(torch.tensor, (X, y, Z, q_mean))
    weights = [torch.tensor(weight, requires_grad=True) for weight in weights]
    head = Variational(Z)
    head.kernel = kernels.ScaleKernel(kernels.RBFKernel(ard_num_dims=Z.shape[1]).initialize(lengthscale=1.0))
    head.kernel.outputscale = 1.0
    head(Z)  # The first call resets q to the prior.
    head.variational_strategy._variational_distribution.initialize(variational_mean=q_mean)
    likelihood = gpytorch.likelihoods.GaussianLikelihood().initialize(noise=NOISE_VARIANCE)
    objective = gpytorch.mlls.VariationalELBO(likelihood, head, TOTAL_ROW_COUNT)
    adam = torch.optim.Adam([*weights, *objective.parameters()], LEARNING_RATE)
    first_outputs = []

    def run():
        adam.zero_grad()
        features = functools.reduce(lambda X, weight: torch.tanh(X @ weight), weights[:-1], X) @ weights[-1]
        loss = -TOTAL_ROW_COUNT * objective(head(features.double()), y.double())
        loss.backward()
        adam.step()
        first_outputs[:] = first_outputs or [loss.item(), weights[0].grad.norm().item()]
        synchronize_device(None)

    return Operation(run, lambda _: first_outputs)


def prepare_derivative_gradient(case):
    """The exact log marginal likelihood of values and derivatives, and its gradient, by Cholesky factorization."""
    X, y, gradients, lengthscales = map(torch.tensor, make_derivative_problem(case))
    targets = torch.column_stack([y, gradients])
    likelihood = gpytorch.likelihoods.MultitaskGaussianLikelihood(case.d + 1, has_global_noise=False)
    likelihood.task_noises = torch.full((case.d + 1,), NOISE_VARIANCE)
    model = ExactWithDerivatives(X, targets, likelihood)
    kernel = kernels.RBFKernelGrad(ard_num_dims=case.d).initialize(lengthscale=lengthscales)
    model.kernel = kernels.ScaleKernel(kernel).initialize(outputscale=1.0)
    objective = gpytorch.mlls.ExactMarginalLogLikelihood(likelihood, model)

    def run():
        model.zero_grad()
        with gpytorch.settings.fast_computations(False, False, False):
            value = objective(model(X), targets) * targets.numel()
            value.backward()
        return synchronize_device(value)

    def summarize(value):
        # Convert from the softplus coordinates to the gradient in the log lengthscales.
        gradient = kernel.raw_lengthscale.grad / torch.sigmoid(kernel.raw_lengthscale) * kernel.lengthscale
        return [value.item(), gradient.norm().item()]

    return Operation(run, summarize)


def reset_peak_device_bytes():
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


run_worker(
    [
        prepare_objective,
        prepare_gradient,
        prepare_fit,
        prepare_condition,
        prepare_predict,
        prepare_mean,
        prepare_covariance,
        prepare_sample,
        prepare_network_step,
        prepare_derivative_gradient,
        run_fit_predict,
    ],
    f"GPyTorch {gpytorch.__version__} on PyTorch {torch.__version__} ({torch.get_default_device()})",
    lambda: torch.cuda.is_available() and torch.cuda.max_memory_allocated(),
    reset_peak_device_bytes,
)
