"""Aggregate calls, as parts of the state and SQL that gives their values from those parts."""

from collections.abc import Callable

from sqlglot import exp

from rtdw_cli.incremental.core.plan import Method, Part
from rtdw_cli.incremental.core.syntax import Node, bare, function_name, write
from rtdw_cli.stream import types

_AGGREGATES = """
    any_value approx_count_distinct approx_quantile approx_top_k arbitrary arg_max arg_max_null arg_min
    arg_min_null argmax argmin array_agg avg bit_and bit_or bit_xor bitstring_agg bool_and bool_or corr count
    count_if count_star countif covar_pop covar_samp entropy favg first fsum geomean geometric_mean
    group_concat histogram json_group_array json_group_object kahan_sum kurtosis kurtosis_pop last list
    listagg mad max max_by mean median min min_by mode percentile_cont percentile_disc product quantile
    quantile_cont quantile_disc
    regr_avgx regr_avgy regr_count regr_intercept regr_r2 regr_slope regr_sxx regr_sxy regr_syy
    reservoir_quantile sem skewness stddev stddev_pop stddev_samp string_agg sum sumkahan var_pop var_samp
    variance wavg weighted_avg
"""
AGGREGATES = frozenset(_AGGREGATES.split())
_COMBINABLE = ("bool_and", "bool_or", "bit_and", "bit_or")


def is_aggregate(node: Node) -> bool:
    """Whether it is a whole call, with any FILTER, that is not a window's function."""
    if isinstance(node.parent, exp.Window) and node.arg_key == "this":
        return False
    if isinstance(node.parent, exp.Filter | exp.WithinGroup) and node.arg_key == "this":
        return False
    return isinstance(node, exp.Filter | exp.WithinGroup) or function_name(node) in AGGREGATES


def has_aggregate(node: Node) -> bool:
    return any(map(is_aggregate, node.walk()))


class Measures:
    def __init__(self, type_of: Callable[[str], str]) -> None:
        self.parts: dict[str, Part] = {}  # by their SQL
        self._type_of = type_of

    def value(self, node: Node) -> str:
        """SQL over the state for a call whose columns are resolved."""
        call, condition = (node.this, node.expression.this) if isinstance(node, exp.Filter) else (node, None)
        function = function_name(call.this if isinstance(call, exp.WithinGroup) else call) or ""
        arguments = [bare(each) for each in call.expressions]
        if function in ("count", "count_star") and all(
            isinstance(each, exp.Star | exp.Literal) for each in arguments
        ):
            if condition is None:
                return "_count"
            function, arguments = "count", [exp.Literal.number(1)]
        if len(arguments) == 1 and not isinstance(arguments[0], exp.Distinct | exp.Order):
            argument = write(arguments[0])
            if condition is not None:
                argument = f"CASE WHEN {write(bare(condition))} THEN {argument} END"
            if value := self._decomposed(function, argument):
                return value
        return self._part(write(node), Method.ROWS, function)

    def _decomposed(self, function: str, argument: str) -> str | None:
        if function == "count":
            return self._simple("count", argument, Method.WEIGHTS)
        if function in ("min", "max"):
            return self._simple(function, argument, Method.EXTREME)
        if function in _COMBINABLE:
            return self._simple(function, argument, Method.INSERTS)
        if function not in ("sum", "avg", "mean"):
            return None
        type_ = self._type_of(argument).lower()
        if not types.is_number(type_):
            return None
        is_float = type_ in types.FLOATS
        total = self._simple("sum", argument, Method.INSERTS if is_float else Method.WEIGHTS)
        count = self._simple("count", argument, Method.WEIGHTS)  # a sum of nothing is NULL, not 0
        if function == "sum":
            return total
        # One division of two whole numbers rounds only once.
        unit = 10 ** (types.decimal_size(type_) or (0, 0))[1]
        if unit > 1:
            total = f"CAST(replace(CAST({total} AS VARCHAR), '.', '') AS HUGEINT)"
        return f"(CAST({total} AS DOUBLE) / (CAST({count} AS DOUBLE) * {unit}))"

    def _simple(self, function: str, argument: str, method: Method) -> str:
        return self._part(f"{function}({argument})", method, function, argument)

    def _part(self, sql: str, method: Method, function: str, argument: str = "") -> str:
        if sql not in self.parts:
            name = f"_p{len(self.parts)}"
            self.parts[sql] = Part(name, sql, self._type_of(sql), method, function, argument)
        return self.parts[sql].name
