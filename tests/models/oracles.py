"""What each model should hold, in plain SQL over `history.T`. In a `Bank`, each commit is one instant."""


def _stays(versions, key, order, watched):
    """Each run of versions that follow one another with the same watched values."""
    return f"""(
        select {key}, {watched}, min({order}) as place, arg_min(first_version, {order}) as first_version,
            min(_valid_from) as began, arg_max_null(_valid_to, {order}) as ended,
            arg_max(is_deleted, {order}) as is_deleted
        from (
            select *, sum(is_start::int) over (partition by {key} order by {order}) as stay
            from (
                select *, v as first_version,
                    lag(_end_seq) over w is distinct from _seq
                        or row({watched}) is distinct from lag(row({watched})) over w as is_start,
                    _end_seq is not null and lead(_seq) over w is distinct from _end_seq as is_deleted
                from {versions} as v window w as (partition by {key} order by {order})
            )
        ) group by {key}, {watched}, stay
    )"""


def _hashed(*columns):
    texts = (rf"replace(replace({each}::text, '\', '\\'), '|', '\|')" for each in columns)
    return f"md5(concat_ws('|', {', '.join(texts)}))"


ACCOUNTS = "(from history.accounts where _end_seq is distinct from _seq)"  # that a reader could have seen
LATEST = f"(from {ACCOUNTS} qualify _seq = max(_seq) over (partition by bank, no))"
PAYEES = "(from history.payments where to_bank is not null)"


def _previous(column):
    return f"""(
        select {column} from {ACCOUNTS} as old
        where (old.bank, old.no) = (latest.bank, latest.no) and old.{column} is distinct from latest.{column}
        order by _seq desc limit 1
    )"""


def type2(tracked, overwritten):
    """With `city` of type 3."""
    spans = ", ".join(f"span.{each}" for each in tracked)
    return f"""
        select span.bank, span.no, began, ended, ended is null, {spans},
            {", ".join(f"latest.{each}" for each in overwritten)}, latest.city, {_previous("city")}
        from {_stays(ACCOUNTS, "bank, no", "_seq", ", ".join(tracked))} as span
        join {LATEST} as latest on (span.bank, span.no) = (latest.bank, latest.no)
    """


TYPES_1_AND_3 = f"""
    select bank, no, _end_seq is not null, status, city, {_previous("city")}, balance, {_previous("balance")}
    from {LATEST} as latest
"""


def facts(tracked):
    """Each payment, with the start of its account's row, and whether that account has ever been."""
    return f"""
        with spans as (
            select *, began = min(began) over (partition by bank, no) as is_first
            from {_stays(ACCOUNTS, "bank, no", "_seq", ", ".join(tracked))}
            where began is distinct from ended
        )
        select id, began, exists (from {ACCOUNTS} as a where a.bank = to_bank and a.no = to_no)
        from payments left join spans on bank = to_bank and no = to_no and "at" is not null
            and (began <= "at" or is_first) and ("at" < ended or ended is null)
    """


STATES = f"""
    select id, to_bank, began, ended, date_diff('microsecond', began, ended) / 1e6, ended is null, is_deleted,
        if(lag(is_deleted) over w, null, lag(to_bank) over w), if(is_deleted, null, lead(to_bank) over w),
        first_version.to_no
    from {_stays("history.payments", "id", "tick", "to_bank")} window w as (partition by id order by place)
"""

MONTH_ENDS = """
    select month::date, last_day(month), bank, no, balance, status
    from (
        select month, timezone('Europe/Oslo', month + interval 1 month) - interval 1 microsecond as moment
        from range(timestamp '2024-01-01', timestamp '2024-06-01', interval 1 month) as months(month)
    ) join history.accounts on _valid_from <= moment and (_valid_to > moment or _valid_to is null)
"""


def side_by_side(seq, moment):
    return f"""
        select bank, no, one._seq is null or other._seq is null or one.balance is distinct from other.balance,
            one._seq is not null, other._seq is not null,
            one.balance, other.balance, coalesce(other.balance, 0) - coalesce(one.balance, 0)
        from (from history.accounts where _seq <= {seq} and (_end_seq <= {seq}) is not true) as one
        full join (
            from history.accounts where _valid_from <= '{moment}' and (_valid_to <= '{moment}') is not true
        ) as other using (bank, no)
    """


HUB = f"""
    select {_hashed("bank", "no")}, bank, no, min(_valid_from) from (
        select bank, no, _valid_from from history.accounts
        union all select to_bank, to_no, _valid_from from {PAYEES}
    ) group by bank, no
"""

LINK = f"""
    select {_hashed("id", "to_bank", "to_no")}, {_hashed("id")}, {_hashed("to_bank", "to_no")},
        min(_valid_from)
    from {PAYEES} group by id, to_bank, to_no
"""


def satellite(columns):
    listed, key = ", ".join(columns), _hashed("bank", "no")
    return f"""
        with stays as (from {_stays(ACCOUNTS, "bank, no", "_seq", listed)})
        select {key}, began, false, {listed} from stays
        union all select {key}, ended, true, {", ".join("null" for _ in columns)} from stays where is_deleted
    """
