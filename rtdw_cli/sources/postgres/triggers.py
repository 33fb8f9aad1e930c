"""Templates as triggers, which write their events into the log as messages.

Each has a function in a schema that is named after the publication, and that lasts as long as it does.
"""

import time
from contextlib import suppress
from typing import NamedTuple

import msgspec
import psycopg
from psycopg import sql

from rtdw_cli.errors import TryAgain
from rtdw_cli.sources.postgres.catalog import Relation, read_catalog
from rtdw_cli.sources.postgres.server import SPELLING_SETTINGS, Connection, value
from rtdw_cli.sources.postgres.survey import quoted
from rtdw_cli.sources.source import Problem
from rtdw_cli.sources.templates import NO_ROW, Template, Templates, check_columns, invalid

_LOCK_TIMEOUT = "200ms"  # well short of deadlock_timeout, so that it is never the application that yields
_INSTALL_SECONDS = 30
# The inner block always rolls back, which undoes whatever the context locked or wrote. The condition is in
# there too: as the trigger's WHEN it could fail a write, and would keep its columns from being dropped.
_BODY = """#variable_conflict use_column
DECLARE
    _rtdw_message bytea;
    _rtdw_failure text;
    _rtdw_began timestamptz := clock_timestamp();
BEGIN
    BEGIN
        IF ({when}\n) IS NOT TRUE THEN RETURN NULL; END IF;
        SELECT convert_to(json_build_object(
            'event', {name}, 'columns', {columns},
            'types', min(ARRAY[{types}]), 'rows', json_agg(ARRAY[{texts}])
        )::text, 'UTF8')
        INTO _rtdw_message FROM ({context}\n) AS _rtdw_context HAVING count(*) > 0;
        IF _rtdw_message IS NULL THEN RAISE {no_row}; END IF;
        RAISE SQLSTATE 'RTDW0';
    EXCEPTION
        WHEN SQLSTATE 'RTDW0' THEN NULL;
        WHEN query_canceled THEN
            -- The statement's timeout is the application's own, unless this took most of the time.
            IF clock_timestamp() - _rtdw_began < _rtdw_began - statement_timestamp() THEN RAISE; END IF;
            _rtdw_failure := SQLERRM;
        WHEN OTHERS OR assert_failure THEN _rtdw_failure := SQLERRM;
    END;
    IF _rtdw_failure IS NOT NULL THEN
        _rtdw_message := convert_to(json_build_object(
            'event', {name}, 'failure', _rtdw_failure, 'cause', json_build_object(
                'table', {table}, 'on', lower(TG_OP), 'key', (
                    SELECT json_object_agg(key, value)
                    FROM json_each(CASE TG_OP WHEN 'DELETE' THEN to_json(OLD) ELSE to_json(NEW) END)
                    WHERE key = ANY({key})
                )
            )
        )::text, 'UTF8');
    END IF;
    PERFORM pg_catalog.pg_logical_emit_message(true, {prefix}, _rtdw_message);
    RETURN NULL;
END"""
_INSTALLED = """
SELECT proname, obj_description(p.oid, 'pg_proc'), prosrc,
    EXISTS (SELECT FROM pg_trigger WHERE tgfoid = p.oid AND tgenabled IN ('O', 'A'))
FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace WHERE nspname = %s"""


class Installed(NamedTuple):
    template: Template
    body: str
    has_trigger: bool


class Checked(NamedTuple):
    """A template that the server has accepted."""

    name: str
    template: Template
    relation: Relation
    columns: dict[str, int]  # with their types' oids

    def body(self, publication: str) -> str:
        fields = [f"_rtdw_context.{quoted(column)}" for column in self.columns]
        return _BODY.format(
            when=self.template.when,
            context=self.template.query,
            name=_literal(self.name),
            table=_literal(self.template.table),
            prefix=_literal(publication),
            no_row=_literal(NO_ROW),
            columns=f"{_literal(list(self.columns))}::text[]",
            key=f"{_literal(list(self.relation.root.key))}::text[]",
            # A migration may change the types, so each message has them. COALESCE sees through a domain.
            types=", ".join(f"pg_typeof(coalesce({field}, NULL))::oid::int8" for field in fields),
            texts=", ".join(f"CASE num_nulls({field}) WHEN 0 THEN concat({field}) END" for field in fields),
        )


def installed(db: Connection, publication: str) -> dict[str, Installed]:
    return {
        name: Installed(msgspec.json.decode(definition, type=Template), body, has_trigger)
        for name, definition, body, has_trigger in db.execute(_INSTALLED, [publication])
    }


def validate(db: Connection, templates: Templates) -> list[Checked]:
    """Have the server plan each template, without running it."""
    relations = {each.stream_name: each for each in read_catalog(db, "").tables} if templates else {}
    checked = []
    for name, template in templates.items():
        if not (relation := relations.get(template.table)):
            raise invalid(name, f"there is no table {template.table}")
        if not relation.is_owned:
            raise invalid(name, f"only {relation.owner}, who owns {template.table}, can manage its triggers")
        table = relation.root.sql_name
        query = (
            f"SELECT _rtdw_context.* FROM {table} AS new, {table} AS old,"
            f" LATERAL ({template.query}\n) AS _rtdw_context WHERE ({template.when}\n) LIMIT 0"
        )
        try:
            with db.transaction():
                db.execute("SET TRANSACTION READ ONLY")
                described = db.execute(query, binary=True).description or []  # binary takes one statement
        except (psycopg.ProgrammingError, psycopg.DataError, psycopg.NotSupportedError) as error:
            raise invalid(name, error.diag.message_primary or str(error), error.diag.message_hint) from None
        check_columns(name, [column.name for column in described])
        checked.append(Checked(name, template, relation, {each.name: each.type_code for each in described}))
    return checked


def differences(db: Connection, publication: str, wanted: list[Checked]) -> dict[str, Checked | None]:
    """The templates to install or replace, and with None those to remove."""
    present = installed(db, publication)
    return dict.fromkeys(present.keys() - {each.name for each in wanted}) | {
        each.name: each
        for each in wanted
        if present.get(each.name) != Installed(each.template, each.body(publication), True)
    }


def mismatch(db: Connection, publication: str, wanted: list[Checked]) -> list[Problem]:
    names = ", ".join(differences(db, publication, wanted))
    message = f"the database's triggers don't match the templates: {names}."
    return [Problem(message, "To make them match: --install-triggers")] if names else []


def install(db: Connection, publication: str, wanted: list[Checked]) -> None:
    """One template a transaction, so that each write fires either its old form or its new one."""
    for name, checked in differences(db, publication, wanted).items():
        function = f"{publication}.{quoted(name)}()"
        statements = [
            f"CREATE SCHEMA IF NOT EXISTS {publication}",
            f"DROP FUNCTION IF EXISTS {function} CASCADE",
        ]
        _alter(db, statements + (_creation(db, publication, function, checked) if checked else []))


def drop_triggers(db: Connection, publication: str) -> None:
    _alter(db, [f"DROP SCHEMA IF EXISTS {publication} CASCADE"])


def _alter(db: Connection, statements: list[str]) -> None:
    """Never wait long for a table's lock, since the application would queue up behind us."""
    deadline = time.monotonic() + _INSTALL_SECONDS
    while time.monotonic() < deadline:
        with suppress(psycopg.errors.LockNotAvailable), db.transaction():
            for statement in [f"SET LOCAL lock_timeout = '{_LOCK_TIMEOUT}'", *statements]:
                db.execute(statement)
            return
        time.sleep(0.5)
    raise TryAgain("a long transaction holds a table whose triggers must change.", "Try again later.")


def _creation(db: Connection, publication: str, function: str, checked: Checked) -> list[str]:
    """It runs with capture's rights and settings, whichever role writes the table."""
    path = ", ".join([*map(quoted, value(db, "SELECT current_schemas(false)::text[]")), "pg_temp"])
    settings = SPELLING_SETTINGS | {"lock_timeout": _LOCK_TIMEOUT}
    definition = msgspec.json.encode(checked.template).decode()
    return [
        f"CREATE FUNCTION {function} RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER"
        f" SET search_path = {path} {' '.join(f'SET {key} = {_literal(to)}' for key, to in settings.items())}"
        f" AS {_literal(checked.body(publication))}",
        f"COMMENT ON FUNCTION {function} IS {_literal(definition)}",
        f"CREATE TRIGGER {publication}_{checked.name} AFTER {' OR '.join(checked.template.operations)}"
        f" ON {checked.relation.root.sql_name} FOR EACH ROW EXECUTE FUNCTION {function}",
    ]


def _literal(constant: object) -> str:
    return sql.Literal(constant).as_string()
