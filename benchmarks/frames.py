"""The cost of converting a data frame to a model's inputs."""


def run_frames(harness):
    """Encode a million rows of 4 numeric, 2 text, 1 boolean and 1 date column, as for training."""
    if not harness.select_libraries(["jaxgp"]):
        return
    cases = [
        {"task": "encode_frame", "n": 10**6, "frame_library": library, "has_text_dates": has_text_dates}
        for has_text_dates in (False, True)
        for library in ("pandas", "polars", "pyarrow")
    ]
    for case, report in zip(cases, harness.run_cases("jaxgp", cases), strict=True):
        if report:
            dates = "ISO 8601 text" if case["has_text_dates"] else "datetime dtype"
            print(f"  {case['frame_library']:10}dates as {dates:16}{report['seconds']:8.3f} s")
