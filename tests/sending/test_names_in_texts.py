"""Names that a library reads out of a query, a formula or an expression."""

import pytest

# It does not say globals(), which would have all of the notebook's names sent.
ARRIVED = "print(sorted((lambda: 0).__globals__.keys() & {*'frame x y scale twice model'.split()}))"


def test_polars_finds_the_notebooks_frames(xkernel):
    xkernel.ok("""
        import polars as pl
        first, second, third = (pl.DataFrame({"a": [number]}) for number in range(3))
        queries = {"one": "SELECT a FROM second"}
        def first_of(table): return pl.sql(f"select a from {table}").collect().item()
    """)
    cell = "print(pl.sql('select a from third').collect().item(), pl.sql(queries['one']).collect().item())"
    assert xkernel.ok(f"%%distributed nprocs=1\n{cell}").out == "[rank 0] 2 1\n"
    assert xkernel.ok("%%distributed nprocs=1\nprint(first_of('first'))").out == "[rank 0] 0\n"


@pytest.mark.parametrize(
    ("text", "sent"),
    [
        ("scale * x + sin(y)", ["scale", "x", "y"]),
        ("y ~ twice(x) + column:other", ["twice", "x", "y"]),
        ("select * from frame join model using (x)", ["frame", "x"]),
        ("loaded x rows from frame", []),
        ("frame/x", []),
        ("x (validation)", []),
        ("model + frame", ["frame"]),
    ],
)
def test_only_a_text_that_is_code_sends_the_values_that_it_names(xkernel, text, sent):
    xkernel.ok("""
        import numpy
        frame = x = y = numpy.ones(2)
        scale, twice, model = 2, lambda value: 2 * value, object()
    """)
    assert xkernel.ok(f"%%distributed nprocs=1\ntext = {text!r}\n{ARRIVED}").out == f"[rank 0] {sent}\n"
