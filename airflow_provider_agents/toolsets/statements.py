"""Which SQL a model may run. What runs is written anew from the tree that was checked, so nothing hides in the text."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import sqlglot
from sqlglot import exp
from sqlglot.dialects import Dialect
from sqlglot.errors import ErrorLevel, SqlglotError
from sqlglot.optimizer.normalize_identifiers import normalize_identifiers

from airflow_provider_agents.errors import AgentConfigError

_MOST_CHARS = 100_000
_WRITES = (exp.Insert, exp.Update, exp.Delete, exp.Merge)
# Each of these changes something, or reaches data without naming a table.
_NEVER = (exp.Command, exp.Into, exp.Lock, exp.NextValueFor, exp.ReadCSV, exp.ReadParquet, exp.TableFromRows, exp.Hint)
# sqlglot knows hundreds of pure functions. One that it does not know may read any table, as query_to_xml does.
_HARMLESS = """
    age array_position cardinality clock_timestamp date_part datetime every json_agg json_array json_array_elements
    json_array_elements_text json_array_length json_build_array json_build_object json_each json_each_text json_typeof
    json_valid jsonb_agg jsonb_array_elements jsonb_array_elements_text jsonb_array_length jsonb_build_array
    jsonb_build_object jsonb_each jsonb_each_text jsonb_object_keys jsonb_typeof julianday make_date now octet_length
    printf regexp_match regexp_matches regexp_split_to_array row row_to_json time to_json to_jsonb total trunc
    unixepoch
"""


class Refused(Exception):
    """Says why, to the model."""


@dataclass
class Statement:
    sql: str
    writes: bool


class Checker:
    def __init__(self, dialect: str, tables: Sequence[str], functions: Sequence[str], *, allow_writes: bool) -> None:
        self._dialect = Dialect.get_or_raise(dialect if Dialect.get(dialect) else None)
        self._listed, self._allow_writes = ", ".join(tables), allow_writes
        self._functions = {name.lower() for name in (*_HARMLESS.split(), *functions)}
        try:
            self._tables = {self._name(exp.to_table(table, dialect=self._dialect)) for table in tables}
        except SqlglotError as error:
            raise AgentConfigError(f"allowed_tables must be written as in SQL, quoted if need be: {error}") from None

    def table(self, name: str) -> tuple[str, str | None, str]:
        """Return an allowed table as SQL, its schema and its name."""
        try:
            table: exp.Expr | None = exp.to_table(name, dialect=self._dialect)
        except (SqlglotError, RecursionError):
            table = None
        if not isinstance(table, exp.Table):
            raise Refused(f"That is no table's name. The tables are: {self._listed}.")
        self._allow(table)
        *above, last = self._name(table)
        return ".".join(part.sql(self._dialect) for part in table.parts), ".".join(above) or None, last

    def statement(self, sql: str, most_rows: int) -> Statement:
        if len(sql) > _MOST_CHARS:
            raise Refused(f"The statement is longer than {_MOST_CHARS} characters.")
        try:
            trees = [tree for tree in sqlglot.parse(sql, self._dialect) if tree and not isinstance(tree, exp.Semicolon)]
            if len(trees) != 1:
                raise Refused("Send exactly one statement.")
            tree = trees[0]
            if not isinstance(tree, (exp.Query, *_WRITES) if self._allow_writes else exp.Query):
                raise Refused(f"Only SELECT{', INSERT, UPDATE, DELETE and MERGE' * self._allow_writes} may be run.")
            for node in tree.walk():
                self._check(node, tree)
            if writes := isinstance(tree, _WRITES):
                tree.set("returning", None)
            elif isinstance(tree, exp.Select | exp.SetOperation) and not tree.args.get("limit"):
                tree = tree.limit(most_rows)  # Some drivers load a whole result, however little is fetched.
            return Statement(tree.sql(self._dialect, comments=False, unsupported_level=ErrorLevel.RAISE), writes)
        except (SqlglotError, RecursionError) as error:
            text = str(error).replace("\033[4m", "").replace("\033[0m", "")
            raise Refused(f"The statement cannot be read: {text[:500]}") from None

    def _check(self, node: exp.Expr, tree: exp.Expr) -> None:
        nested_write = isinstance(node, _WRITES) and node is not tree and not isinstance(node.parent, exp.When)
        if isinstance(node, _NEVER) or nested_write or (isinstance(node, exp.In) and node.args.get("field")):
            raise Refused(f"This is not allowed here: {node.sql(self._dialect)[:200]}")
        if isinstance(node, exp.Func):
            qualified = isinstance(node.parent, exp.Dot) and node.arg_key == "expression"
            qualified |= isinstance(node.parent, exp.Table) and bool(node.parent.db)
            unknown = isinstance(node, exp.Anonymous | exp.AnonymousAggFunc)
            name = (node.name if unknown else node.sql_name()).lower()
            if qualified or (unknown and name not in self._functions):
                raise Refused(f"The function {name} is not allowed{' with a schema' * qualified}. Use standard ones.")
        elif isinstance(node, exp.Table) and not isinstance(node.this, exp.Func) and not self._is_cte(node, tree):
            self._allow(node)

    def _allow(self, table: exp.Table) -> None:
        if not all(isinstance(part, exp.Identifier) for part in table.parts) or self._name(table) not in self._tables:
            raise Refused(f"The table {table.sql(self._dialect)[:200]} is not allowed. Use only: {self._listed}.")

    def _is_cte(self, table: exp.Table, tree: exp.Expr) -> bool:
        """Where databases disagree on whether a name means the CTE or a table, it counts as the table."""
        if len(table.parts) != 1 or not isinstance(table.parent, exp.From | exp.Join):
            return False
        if table.parent.parent is tree and isinstance(tree, exp.Delete):
            return False
        name, visible, path = self._name(table), [], [table]
        while (above := path[-1].parent) is not None:
            if isinstance(above, exp.With):
                recursing = isinstance(path[-2], exp.Union) and path[-3].arg_key == "expression"
                visible += above.expressions[: (path[-1].index or 0) + bool(above.recursive and recursing)]
            elif not isinstance(path[-1], exp.With) and (clause := above.args.get("with_")):
                visible += clause.expressions
            path.append(above)  # type: ignore[arg-type]
        return any(self._name(exp.Table(this=cte.args["alias"].this.copy())) == name for cte in visible)

    def _name(self, table: exp.Table) -> tuple[str, ...]:
        return tuple(part.name for part in normalize_identifiers(table.copy(), self._dialect).parts)
