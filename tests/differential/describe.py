"""A value as text that is the same in any process. Kernels and ranks import this."""

import re


def describe(value):
    if isinstance(value, dict):
        text = ", ".join(f"{describe(key)}: {describe(item)}" for key, item in value.items())
    elif isinstance(value, list | tuple):
        text = ", ".join(map(describe, value))
    elif isinstance(value, set | frozenset):
        text = ", ".join(sorted(map(describe, value)))
    elif hasattr(value, "to_dict") and hasattr(value, "dtypes"):
        text = f"{value.to_dict()} {value.dtypes}"
    elif hasattr(value, "tolist") and not isinstance(value, type):
        text = f"{value.tolist()} {getattr(value, 'dtype', '')} {getattr(value, 'requires_grad', '')}"
    else:
        text = re.sub(r"0x[0-9a-f]+", "", repr(value))
    # Sums in another number of threads differ in their last digits.
    return (
        type(value).__name__
        + "("
        + re.sub(r"-?\d+\.\d{5,}(e-?\d+)?", lambda one: f"{float(one[0]):.3f}".replace("-0.000", "0.000"), text)
        + ")"
    )
