"""Parse the SQL expressions of `derive`, and reject any that is not a function of one row."""

import re

import polars as pl

from iotctl.errors import UsageError

MAX_EXPRESSION_CHARACTERS = 2000
# Aggregates and window functions read other rows, and table functions read files.
FUNCTIONS = frozenset(
    """abs cbrt ceil exp floor ln log log10 log1p log2 mod pi pow power round sign sqrt trunc
    acos asin atan atan2 cos sin tan cast try_cast coalesce greatest if ifnull least nullif
    char_length ends_with left length lower regexp_like right starts_with strpos substr upper
    date_part extract""".split()  # noqa: SIM905
)
_OPERATORS = frozenset(("and", "or", "not", "in", "between", "case", "when", "then", "else"))
_QUERY_KEYWORDS = frozenset(("select", "over", "table", "values"))
_TOKEN = re.compile(
    r"""\s*(?:(?P<name>[^\W\d]\w*|"[^"]*")\s*(?P<call>\()?|'[^']*'|\d+\.?\d*(?:[eE][-+]?\d+)?"""
    r"|(?!--|/\*)[-+*/%<>=!&|^(),.:~])"
)


def parse_expression(name: str, text: str) -> pl.Expr:
    """Return the SQL expression `text` for the column `name`, or raise `UsageError`.

    The tokens are checked before polars parses them, because parsing a subquery can open files.
    """
    try:
        _check_tokens(text.strip())
        expression = pl.sql_expr(text)
        if expression.meta.has_multiple_outputs() or not expression.meta.root_names():
            raise ValueError("the expression must read a column and give one value")
    except (ValueError, pl.exceptions.PolarsError) as error:
        raise UsageError(f"--column {name}: {str(error).partition('\n')[0]}") from None
    return expression


def _check_tokens(text: str) -> None:
    """Raise `ValueError` unless `text` holds only names, literals, operators and FUNCTIONS."""
    if len(text) > MAX_EXPRESSION_CHARACTERS:
        raise ValueError(f"the expression is over {MAX_EXPRESSION_CHARACTERS:,} characters long")
    offset = 0
    while offset < len(text):
        if not (token := _TOKEN.match(text, offset)):
            raise ValueError(f"cannot parse {text[offset:].lstrip()[:20]!r}")
        word = (token["name"] or "").lower()
        if word in _QUERY_KEYWORDS or (token["call"] and word not in FUNCTIONS | _OPERATORS):
            raise ValueError(
                f"{token['name']} is not one of the row-wise functions that derive supports; "
                "an expression may not read other rows or files"
            )
        offset = token.end()
