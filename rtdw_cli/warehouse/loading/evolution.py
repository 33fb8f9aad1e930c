"""How a stored table takes on the shape of new input, without losing a value."""

import shlex
from collections.abc import Callable

from rtdw_cli.errors import BadData
from rtdw_cli.stream import types
from rtdw_cli.stream.shape import Column, Shape, distinct_names
from rtdw_cli.warehouse.records import StoredColumn, Table

THIS_COMMIT = -1  # stands for a _seq that is not known yet

# Whether every value that a column has ever held is also a value of a type.
Fits = Callable[[Table, StoredColumn, str], bool]


def evolve(table: Table, shape: Shape, replaced: bool, is_empty: bool, fits: Fits) -> Table:
    """`replaced`: all rows are about to be replaced, so the key may change, and so may a type, freely."""
    if replaced:  # every row comes again, so a column that was dropped here can be whole again
        table = table._replace(ignored=())
    elif table.ignored:
        heeded = {name: column for name, column in shape.columns.items() if name not in table.ignored}
        references = tuple(each for each in shape.references if not set(each.columns) & set(table.ignored))
        shape = shape._replace(columns=heeded, references=references)
    live = {column.name: column for column in table.live_columns}
    gone = [column for column in table.columns if column.dropped is not None]
    if shape.complete:
        missing = [name for name, column in live.items() if column.declared and name not in shape.columns]
        gone += [live.pop(name)._replace(dropped=THIS_COMMIT) for name in missing]
    incoming = shape.columns | {
        name: Column(types.UNKNOWN, False) for name in shape.key if name not in shape.columns
    }
    for name, column in incoming.items():
        if name in live:
            if kept := _retyped(table, live[name], column, name in shape.stated, replaced, fits):
                held, wanted = types.stored_as(live[name].type), types.stored_as(kept.type)
                live[name] = kept._replace(via=held) if held != wanted == types.TEXT else kept
                continue
            gone.append(live.pop(name)._replace(dropped=THIS_COMMIT))
        [label] = distinct_names([name], (each.label for each in live.values()))
        id_ = 1 + max((each.id for each in (*live.values(), *gone)), default=0)
        live[name] = StoredColumn(id_, name, label, *column, added=THIS_COMMIT)
    order = [*incoming, *(name for name in live if name not in incoming)] if shape.complete else list(live)
    key = tuple(live[name].id for name in shape.key)
    keys = table.keys or (key,)
    if set(key) != set(keys[-1]):
        if not (replaced or is_empty):
            now = ", ".join(column.name for column in table.key_columns)
            raise BadData(
                f"{table.name} has {f'the key ({now})' if now else 'no key'}, but this input has "
                f"{'the key (' + ', '.join(shape.key) + ')' if key else 'none'}; nothing of it was stored.",
                "To change the key, send the table again: rtdw-load --replace, or rtdw-capture --resync",
            )
        keys = (*keys, key)
    return table._replace(
        columns=(*(live[name] for name in order), *gone), keys=keys, references=shape.references
    )


def stamp(table: Table, seq: int) -> Table:
    """Put the commit's `_seq` where it was not yet known."""

    def known(when: int | None) -> int | None:
        return seq if when == THIS_COMMIT else when

    columns = (
        each._replace(added=known(each.added) or 0, dropped=known(each.dropped)) for each in table.columns
    )
    return table._replace(columns=tuple(columns))


def _retyped(
    table: Table, stored: StoredColumn, new: Column, stated: bool, replaced: bool, fits: Fits
) -> StoredColumn | None:
    """The column in a type for both its old and new values; None if it must start afresh."""
    old = stored.in_stream
    if old == new:
        return stored
    if old.type == new.type:
        return stored._replace(
            declared=old.declared or new.declared, past_double=old.past_double or new.past_double
        )
    if old.widens_to(new) or (stated and fits(table, stored, new.type)):
        return stored._replace(type=new.type, declared=new.declared, past_double=False)
    if stated and replaced:
        return None
    if new.widens_to(old):
        return stored
    both = types.common(old.type, new.type)
    if both == types.TEXT and stated:
        raise BadData(
            f"{table.name}.{stored.name} has held {old.type} values that are not {new.type}.",
            f"To keep both as text: rtdw-load --type {shlex.quote(stored.name + '=text')}\n"
            "To start the column afresh: rtdw-load --replace, or rtdw-capture --resync",
        )
    # Unless it is stated, this is two loaders meeting a new column at once, with different kinds.
    return stored._replace(type=both, declared=old.declared or new.declared or both == types.TEXT)
