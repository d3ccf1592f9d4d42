"""`dataset.filter` compares columns with values, joined by `and`, `or` and `not`. It is parsed, never executed."""

import ast
import operator
from collections.abc import Callable
from typing import Any

from app.data.record import BadRecord
from app.data.sources.fields import Fields, cell_value, find_column
from app.messages import UserError

_WORDS = {"true": True, "false": False, "null": None}
_COMPARISONS: dict[type, Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda value, options: value in options,
    ast.NotIn: lambda value, options: value not in options,
}


class RowFilter:
    def __init__(self, text: str) -> None:
        self.unseen_columns: set[str] = set()
        """The filter names these columns, and no row so far has had them."""
        try:
            self.keeps = self._test(ast.parse(text.strip(), mode="eval").body)
        except (SyntaxError, ValueError, KeyError, TypeError, RecursionError):
            raise UserError(
                f"dataset.filter cannot read `{text}`. Compare a column with a value, as in `label == true` "
                'or `reward >= 0.5 and info.kind in ["a", "b"]`.'
            ) from None
        self.columns = {column.partition(".")[0] for column in self.unseen_columns}

    def _test(self, node: ast.expr) -> Callable[[Fields], bool]:
        if isinstance(node, ast.BoolOp):
            tests = [self._test(value) for value in node.values]
            join = all if isinstance(node.op, ast.And) else any
            return lambda row: join([test(row) for test in tests])  # no short circuit, so every column is seen
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            test = self._test(node.operand)
            return lambda row: not test(row)
        if not isinstance(node, ast.Compare) or len(node.ops) != 1:
            raise ValueError
        column, compare = _column(node.left), _COMPARISONS[type(node.ops[0])]
        wanted = _literal(node.comparators[0])
        if isinstance(wanted, list) != isinstance(node.ops[0], ast.In | ast.NotIn):
            raise ValueError
        as_text = isinstance(wanted[0] if isinstance(wanted, list) and wanted else wanted, str)
        self.unseen_columns.add(column)

        def comparison(row: Fields) -> bool:
            value = self._value(row, column)
            if isinstance(value, str) and not as_text:
                value = cell_value(value)
            try:
                return compare(value, wanted)
            except TypeError:
                if value is None:
                    return False
                raise BadRecord(f"dataset.filter cannot compare `{column}`, {value!r:.40}, with {wanted!r}") from None

        return comparison

    def _value(self, row: Fields, column: str) -> Any:
        if (found := find_column(row, column)) is None:
            return None
        self.unseen_columns.discard(column)
        holder, key = found
        return holder[key]


def _column(node: ast.expr) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_column(node.value)}.{node.attr}"
    if isinstance(node, ast.Name):
        return node.id
    raise ValueError


def _literal(node: ast.expr) -> Any:
    if isinstance(node, ast.List | ast.Tuple):
        return [_literal(item) for item in node.elts]
    return _WORDS[node.id] if isinstance(node, ast.Name) else ast.literal_eval(node)
