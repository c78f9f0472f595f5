import gpboost
import numpy as np
from problems import measure_fit_predict
from protocol import run_worker

PREDICTION_NEIGHBOR_COUNT = 120


def run_fit_predict(case):
    """Fit a Vecchia GP with a constant mean.

    Spatial data keep their coordinates and get an isotropic exponential kernel. Other data are standardized and get
    a Matérn-5/2 kernel with one lengthscale per column.
    """
    is_spatial = case.dataset == "satellite"
    kernel = {"cov_function": "exponential"} if is_spatial else {"cov_function": "matern_ard", "cov_fct_shape": 2.5}

    def fit_model(X, y):
        model = gpboost.GPModel(gp_coords=X, gp_approx="vecchia", likelihood="gaussian", **kernel)
        model.fit(y=y, X=np.ones((len(X), 1)))
        model.set_prediction_data(num_neighbors_pred=min(PREDICTION_NEIGHBOR_COUNT, len(X) - 1))

        def predict(X_test):
            intercept = np.ones((len(X_test), 1))
            prediction = model.predict(gp_coords_pred=X_test, X_pred=intercept, predict_var=True, predict_response=True)
            return prediction["mu"], prediction["var"]

        return predict

    return measure_fit_predict(case, fit_model, standardize=not is_spatial)


run_worker([run_fit_predict], f"GPBoost {gpboost.__version__}")
