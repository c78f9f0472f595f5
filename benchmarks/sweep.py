"""Every public operation in every call mode, at sizes that were not used for tuning."""

import math

from harness import PEERS

MODES = ("jit", "direct", "vmap")
SIZES = [(5003, 97, 5), (300_007, 61, 13)]
KERNEL_SIZES = [(20_011, 150, 7)]
KERNELS = ["RBF", "Matern52", "RationalQuadratic", "Periodic", "Cosine", "SpectralMixture", "Linear", "Polynomial"]
KERNELS += ["composite", "stationary", "scalar", "deep"]
MIN_SECONDS = 1e-3  # Shorter calls are not ranked.
MAX_CANDIDATE_COUNT = 2**14  # The row limit of the inducing-point initializers.


def list_operations(n, m, d):
    """Return `(name, case, flop_count)` for each operation. `flop_count` is given where no peer implements it."""

    def make_inducing_entry(method, flop_count):
        return f"inducing.{method}", {"task": "inducing", "method": method}, flop_count

    candidate_count, statistics_flops = min(n, MAX_CANDIDATE_COUNT), 2 * n * m * (m + d)
    estimator = {"task": "estimator", "n": min(n, 307), "d": min(d, 5)}
    return [
        ("objective", {"task": "objective"}, None),
        ("gradient", {"task": "gradient"}, None),
        ("gradient, variational", {"task": "gradient", "model": "SVGP"}, None),
        ("gradient, probit", {"task": "gradient", "model": "probit"}, None),
        ("fit, 5 Adam steps", {"task": "fit"}, None),
        ("condition", {"task": "condition"}, None),
        ("predict", {"task": "predict"}, None),
        ("mean", {"task": "mean"}, None),
        ("covariance", {"task": "covariance"}, None),
        ("sample", {"task": "sample"}, None),
        ("sample_functions", {"task": "sample_functions", "test_row_count": min(n, 10_007)}, None),
        ("leave_one_out, exact", {"task": "leave_one_out", "model": "exact", "n": min(n, 1009)}, None),
        ("GPRegressor", estimator, None),
        ("GPClassifier", estimator | {"model": "probit"}, None),
        make_inducing_entry("kmeans", None),
        ("update", {"task": "update"}, statistics_flops + m**3),
        ("leave_one_out", {"task": "leave_one_out"}, 2 * statistics_flops + 2 * m**3),
        ("from_data", {"task": "from_data"}, 40 * candidate_count * m * d + (35 * 512**3 if n > 512 else 8 * n**3)),
        make_inducing_entry("random", n),
        make_inducing_entry("grid", 2 * n),
        make_inducing_entry("quantiles", n * n.bit_length()),
        make_inducing_entry("farthest", 2 * n * m * d),
        make_inducing_entry("greedy_variance", candidate_count * m * (m + 2 * d)),
        make_inducing_entry("pivoted_cholesky", candidate_count * m * (m + 2 * d)),
    ]


def make_base_case(n, m, d):
    return {"n": n, "m": m, "d": d, "test_row_count": n, "kernel": "Matern52", "min_seconds": 0.3}


def get_seconds(report):
    return report["seconds"] if report else math.nan


def find_fastest_peers(harness, cases, expected_reports, peers):
    """Return `(seconds, name)` of the fastest of `peers` for each case, or None if none supports it."""
    timings = [[] for _ in cases]
    for peer in peers:
        for index, report in enumerate(harness.run_cases(peer, cases)):
            if report and expected_reports[index]:
                harness.check_agreement(peer, cases[index], report, expected_reports[index])
                timings[index].append((report["seconds"], peer))
    return [min(case_timings, default=None) for case_timings in timings]


def compare_operations(harness, size, flop_rate):
    """Print a table, and return `(name, jit_speedup, direct_speedup)` for each operation that a peer implements."""
    names, cases, flop_counts = zip(*list_operations(*size), strict=True)
    cases = [make_base_case(*size) | case for case in cases]
    reports = {}
    for mode in MODES:
        # Estimators are not traceable. With --tiny, the first operation is enough to exercise a mode.
        indices = [
            index
            for index, case in enumerate(cases)
            if mode == "direct" or (index == 0 if harness.options.tiny else case["task"] != "estimator")
        ]
        mode_reports = harness.run_cases("jaxgp", [cases[index] | {"mode": mode} for index in indices])
        reports[mode] = {index: report for index, report in zip(indices, mode_reports, strict=True) if report}
    direct_reports = [reports["direct"].get(index) for index in range(len(cases))]
    fastest_peers = find_fastest_peers(harness, cases, direct_reports, [*PEERS, "scikit-learn"])

    print(f"{'n={}, m={}, d={}; ms'.format(*size):32}" + "".join(f"{mode:>9}" for mode in MODES) + "  compile s")
    speedups = []
    for index, direct in reports["direct"].items():
        row = {mode: reports[mode][index] for mode in MODES if index in reports[mode]}
        for mode, report in row.items():
            harness.check_agreement(f"jaxgp ({mode})", cases[index], report, direct)
        seconds = row.get("jit", direct)["seconds"]
        columns = "".join(f"{row[mode]['seconds'] * 1e3:9.2f}" if mode in row else " " * 9 for mode in MODES)
        comparison = f"{seconds * flop_rate / flop_counts[index]:.0f}× its FLOP bound" if flop_counts[index] else ""
        if seconds < MIN_SECONDS and not harness.options.tiny:
            continue
        if fastest_peers[index]:
            peer_seconds, peer = fastest_peers[index]
            speedups.append((names[index], peer_seconds / seconds, peer_seconds / direct["seconds"]))
            comparison = f"{speedups[-1][1]:.1f}× {peer}, and {speedups[-1][2]:.2f}× called directly"
        print(f"  {names[index]:30}{columns}{direct['compile_seconds']:8.1f}     {comparison}")
    peaks = (max((report["peak_gib"] for report in reports[mode].values()), default=math.nan) for mode in MODES)
    print(f"  {'peak GiB':30}" + "".join(f"{peak:9.2f}" for peak in peaks))
    return speedups


def compare_kernels(harness, size):
    """Print a table, and return `(name, speedup, None)` for each kernel that a peer implements."""
    task = "objective" if harness.options.tiny else "gradient"  # The objective compiles in a third of the time.
    # Only objectives are compared: where Kuu is singular, the gradient in Z depends on each library's jitter.
    cases = [make_base_case(*size) | {"task": task, "kernel": name, "checked_count": 1} for name in KERNELS]
    reports, speedups = harness.run_cases("jaxgp", cases), []
    print("VFE value and gradient, n={}, m={}, d={}".format(*size))
    for name, report, fastest in zip(KERNELS, reports, find_fastest_peers(harness, cases, reports, PEERS), strict=True):
        if report:
            line = f"  {name:20}{report['seconds'] * 1e3:8.1f} ms   compile {report['compile_seconds']:.1f} s"
            if fastest:
                speedups.append((f"gradient, {name} kernel", fastest[0] / report["seconds"], None))
                line += f"   {speedups[-1][1]:.1f}× {fastest[1]}"
            print(line)
    return speedups


def measure_scaling(harness, n=20_011, m=97, d=5):
    print(f"Time ratios at 10 n and at 10 m, from n={n}, m={m}, d={d}")
    names, cases, _ = zip(*(entry for entry in list_operations(n, m, d) if "n" not in entry[1]), strict=True)
    sizes = (n, m, d), (10 * n, m, d), (n, 10 * m, d)
    runs = [harness.run_cases("jaxgp (direct)", [case | make_base_case(*size) for case in cases]) for size in sizes]
    for name, *reports in zip(names, *runs, strict=True):
        base, *scaled = map(get_seconds, reports)
        print(f"  {name:30}" + "".join(f"{seconds / base:8.1f}×" for seconds in scaled))


def run_sweep(harness):
    """Each operation and kernel against its fastest peer or its FLOP count, and its scaling with n and m."""
    flop_rate = 2 * 1024**3 / get_seconds(harness.run_case("jaxgp", {"task": "matmul", "m": 1024}))
    print(f"Matrix product: {flop_rate / 1e9:.0f} GFLOP/s")
    size_count = 1 if harness.options.tiny else None
    speedups_by_size = {size: compare_operations(harness, size, flop_rate) for size in SIZES[:size_count]}
    speedups_by_size |= {size: compare_kernels(harness, size) for size in KERNEL_SIZES[:size_count]}
    if speedups_by_size := {size: speedups for size, speedups in speedups_by_size.items() if speedups}:
        ranked = sorted((ratio, name, size) for size, rows in speedups_by_size.items() for name, ratio, _ in rows)
        print("Smallest speedups", *(f"  {ratio:.2f}× {name} {size}" for ratio, name, size in ranked[:12]), sep="\n")
    measure_scaling(harness)
