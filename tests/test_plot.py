import matplotlib.dates as mdates
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from helpers import assert_allclose
from helpers.problems import make_regression
from scipy import stats

import jaxgp as gp
from jaxgp import plot
from jaxgp.kernels import RBF, Categorical, Coregion, Linear

X, Y = make_regression(n=64)
TABLE = pd.DataFrame({"date": pd.date_range("2025-01-01", periods=64), "shop": ["$_$", "north"] * 32, "price": X[:, 0]})
DATE_KERNEL = RBF(np.timedelta64(9, "D")).on("date")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_posterior_and_history_draw_one_input():
    model = gp.SparseGP(gp.kernels.RBF(), X[:5, 0])
    result, ax = gp.fit(model, X[:, 0], Y, max_steps=5), plt.subplots()[1]
    assert plot.posterior(result.posterior, X[:, 0], Y, start=model, ax=ax) is ax
    mean, start, end = ax.lines
    assert_allclose(mean.get_ydata(), result.posterior.mean(mean.get_xdata()))
    assert_allclose([start.get_xdata(), end.get_xdata()], [X[:5, 0], result.model.inducing.value[:, 0]])
    assert_allclose(plot.history(result).lines[0].get_ydata(), result.history)


def test_posterior_calibration_and_relevance_draw_two_inputs():
    posterior = gp.SparseGP(gp.kernels.RBF([1, 1e6]), X[:9]).condition(X, Y)
    assert_allclose(plot.posterior(posterior, X, Y).lines[0].get_xydata(), X[:9])
    prediction = posterior.predict_y(X)
    assert_allclose(plot.calibration(prediction, Y).lines[1].get_ydata()[9], gp.metrics.coverage(prediction, Y, 0.5))
    relevant, irrelevant = (bar.get_width() for bar in plot.relevance(posterior, X).patches)
    assert relevant > 0.5 and irrelevant < 1e-3


def test_posterior_rejects_three_inputs():
    with pytest.raises(ValueError, match="1 or 2 input columns, got 3"):
        plot.posterior(gp.VariationalGP(gp.kernels.RBF(), np.eye(3)).posterior())


@pytest.mark.parametrize("labels", [["price_$_per_$", r"$\unknown$"], [("$_$", 1), ("$_$", 2)], [1, "1"]])
def test_plots_draw_column_labels_literally(labels):
    frame = pd.DataFrame(X, columns=labels)
    posterior = gp.SparseGP(gp.kernels.RBF([1, 1]), X[:9]).condition(frame, Y)
    surface, bars = plot.posterior(posterior, frame, Y), plot.relevance(posterior, frame)
    for ax in (surface, bars):
        ax.figure.draw_without_rendering()  # Raises if a label is parsed as mathtext.
    expected = list(map(str, labels))
    assert [surface.get_xlabel(), surface.get_ylabel()] == expected
    assert [label.get_text() for label in bars.get_yticklabels()] == expected


def get_band(ax, index=-1):
    """Return the lower and upper limits of a `fill_between` band, in the order of x."""
    vertices = pd.DataFrame(ax.collections[index].get_paths()[0].vertices).groupby(0)[1]
    return np.array([vertices.min(), vertices.max()])


def get_tick_labels(axis):
    return [label.get_text() for label in axis.get_ticklabels()]


@pytest.fixture(scope="module")
def table_posterior():
    kernel = DATE_KERNEL + Categorical().on("shop") + Linear().on("price") + DATE_KERNEL * RBF().on("price")
    return gp.ExactGP(kernel).condition(TABLE, Y)


def test_posterior_draws_dates_with_one_curve_for_each_level():
    frame = TABLE[["shop", "date"]].assign(date=TABLE["date"].dt.tz_localize("Etc/GMT-2"))
    posterior = gp.ExactGP(DATE_KERNEL * Categorical().on("shop")).condition(frame, Y)
    ax = plot.posterior(posterior, frame, Y, limits=("2025-02-01T00:00Z", "2025-04-01T00:00Z"))
    ax.figure.draw_without_rendering()
    assert ax.get_xlabel() == "date (UTC)"
    assert_allclose(ax.get_xlim(), mdates.date2num(np.array(["2025-02-01", "2025-04-01"], "datetime64[D]")))
    assert_allclose(np.asarray(ax.collections[0].get_offsets())[:, 0], mdates.date2num(frame["date"]))
    assert [line.get_label() for line in ax.lines] == ["$_$", "north"]
    dates, mean = ax.lines[1].get_data()
    expected = posterior.predict_y(pd.DataFrame({"shop": "north", "date": pd.to_datetime(dates, utc=True)}))
    assert_allclose(mean, expected.mean)
    assert_allclose(get_band(ax), np.array(expected.interval()))


def test_posterior_draws_durations_in_a_suitable_unit():
    frame = pd.DataFrame({"delay": pd.to_timedelta(np.arange(64), "h") / 4})
    posterior = gp.ExactGP(RBF(3600.0)).condition(frame, Y)
    ax = plot.posterior(posterior, frame, Y)
    assert ax.get_xlabel() == "delay (hours)"
    assert_allclose(np.asarray(ax.collections[0].get_offsets())[:, 0], np.arange(64) / 4)
    limits = pd.to_timedelta([0, 30], "min")
    assert plot.posterior(posterior, frame[:0], Y[:0], limits=limits).get_xlim() == (0, 30)


def test_posterior_draws_an_index_column_as_levels():
    inputs = np.column_stack([X[:, 0], np.arange(64) % 3])
    ax = plot.posterior(gp.ExactGP(RBF().on(0) * Coregion(3).on(1)).condition(inputs, Y))
    assert [line.get_label() for line in ax.lines] == ["0", "1", "2"]


@pytest.mark.parametrize("statistic", ["mean", "std"])
def test_posterior_map_spans_the_statistic_and_stays_visible(statistic):
    posterior, (points, targets) = gp.SparseGP(RBF([1, 1e6]), X[:9]).condition(X, Y), make_regression(n=20_000)
    ax = plot.posterior(posterior, points, targets, statistic=statistic)
    ax.figure.draw_without_rendering()
    contours, scatter = ax.collections
    values = np.asarray(getattr(posterior.predict_y(points), statistic))
    assert_allclose([contours.zmin, contours.zmax], [values.min(), values.max()], atol=0.05)
    axes_area = np.prod(ax.bbox.size * 72 / ax.figure.dpi)
    assert len(scatter.get_offsets()) == len(points) and scatter.get_sizes()[0] * len(points) < 0.05 * axes_area


def test_plots_have_one_panel_for_each_target():
    targets = pd.DataFrame({"height": Y, "weight": 10 * X[:, 0]})
    posterior = gp.SparseGP(RBF(), X[:5, 0]).condition(X[:, 0], targets)
    axes = plot.posterior(posterior, X[:, 0], targets[["weight", "height"]])
    assert [ax.get_ylabel() for ax in axes] == ["height", "weight"]
    assert_allclose(np.asarray(axes[1].collections[0].get_offsets())[:, 1], targets["weight"])
    grid, mean = plot.posterior(posterior, target="weight").lines[0].get_data()
    assert_allclose(mean, np.asarray(posterior.predict_y(grid).mean)[:, 1])
    assert [ax.get_title() for ax in plot.relevance(posterior, X[:, 0])] == ["height", "weight"]
    prediction = posterior.predict_y(X[:, 0])
    lines = plot.calibration(prediction, targets).lines[1:]
    assert [line.get_label() for line in lines] == ["height", "weight"]
    assert_allclose([line.get_ydata()[9] for line in lines], gp.metrics.coverage(prediction, targets, 0.5))
    with pytest.raises(ValueError, match=r"target must be one of \['height', 'weight'\].*got 'age'"):
        plot.posterior(posterior, target="age")
    with pytest.raises(ValueError, match="ax must hold 2 axes"):
        plot.posterior(posterior, ax=axes[0])


def test_partial_effects_average_over_the_other_columns(table_posterior):
    date, shop, price = plot.partial_effects(table_posterior, TABLE, grid_size=2)
    assert [ax.get_xlabel() for ax in (date, shop, price)] == list(TABLE)
    assert get_tick_labels(shop.xaxis) == ["$_$", "north"]
    assert_allclose(shop.lines[0].get_ydata()[1], np.mean(np.asarray(table_posterior.mean(TABLE.assign(shop="north")))))
    rows, weights = TABLE.assign(price=X[:, 0].max()), np.full(64, 1 / 64)
    mean = weights @ np.asarray(table_posterior.mean(rows))
    std = np.sqrt(weights @ np.asarray(table_posterior.covariance(rows)) @ weights)
    assert_allclose(get_band(price)[:, 1], stats.norm.interval(0.95, mean, std))


def test_relevance_of_a_categorical_column_is_the_std_across_levels(table_posterior):
    means = [table_posterior.mean(TABLE.assign(shop=level))[0] for level in ("$_$", "north")]
    assert_allclose(plot.relevance(table_posterior, TABLE).patches[1].get_width(), np.std(means))


def test_components_draws_each_term_against_its_columns(table_posterior):
    axes = plot.components(table_posterior, TABLE)
    axes[0].figure.draw_without_rendering()
    titles = ["RBF(date)", "Categorical(shop)", "Linear(price)", "RBF(date) × RBF(price)"]
    assert [ax.get_title("left") for ax in axes] == titles
    assert [ax.get_xlabel() for ax in axes] == ["date", "shop", "price", "date"]
    prices, mean = axes[2].lines[0].get_data()
    expected = table_posterior.predict_component(TABLE.iloc[[0] * len(prices)].assign(price=prices), 2)
    assert_allclose(mean, expected.mean)
    assert_allclose(get_band(axes[2]), np.array(expected.interval()))


def test_components_against_one_column_are_evaluated_at_the_rows(table_posterior):
    axes = plot.components(table_posterior, TABLE, column="date")
    assert [ax.get_xlabel() for ax in axes] == ["date"] * 4
    dates, mean = axes[2].lines[0].get_data()
    assert_allclose(mean[np.argsort(dates)], table_posterior.predict_component(TABLE, 2).mean)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (plot.partial_effects, {"columns": ["cost"]}, "columns must be one of.*got 'cost'"),
        (plot.components, {"labels": ["trend"]}, "one entry for each of the 4 terms"),
        (plot.components, {"limits": (0, 1)}, r"pair for each of the columns \['date', 'price'\]"),
    ],
)
def test_plots_reject_invalid_options(table_posterior, function, options, message):
    with pytest.raises(ValueError, match=message):
        function(table_posterior, TABLE, **options)
