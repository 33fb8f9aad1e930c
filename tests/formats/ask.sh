# What each kept warehouse must go on answering.
rtdw-query 'from orders order by id; from history.orders order by id, _seq; from kinds; from bag order by n;
    from history.rekeyed order by _seq; select table_name, line from rejects;
    select * exclude (is_open) from agg.sales_1d order by all;
    from mart.by_city order by city; from mart.order_dim order by all'
rtdw-query --as-of first 'select count(*), sum(total) from orders'
rtdw-query --as-of 2026-12-02T13:00:00Z 'select count(*), sum(total) from orders'
