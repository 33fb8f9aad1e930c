-- Each gives on Spark what the embedded engine gives: the same names, types, values and order.
from t order by id;
select id, i // 2, i % 3, i / 0, -i / j, i * j + 1, abs(i), d * d, d + i, d / 3, d % 0.3, f / 0, f % 0 = 'nan'::double, f * d, u + 1,
    round(d, 1), round(f, 2), round(f), floor(f), ceil(f), floor(d), ceil(d), d::int, d::decimal(9,1), d::double,
    if(abs(f) < 1e9, f, 0)::int, if(abs(f) < 1e9, f, 0)::decimal(12,2), b::int, i::boolean, null as nothing,
    i = d, f > 0.1, d between 0 and 2.5, i in (7, null), i not in (1, 2), i is distinct from j, b is not true,
    not b or i > 0, coalesce(d, i, 0), nullif(i, 7), greatest(i, d), least(f, 1), case i when 7 then 'x' end,
    case when b then d when i < 0 then 1 else 0.125 end, gap is null, rtdw_seq(), interval 1 day as span
from t order by id;
select id, length(s), upper(s), lower(s), trim(s), ltrim(s), s || i || d || day, concat(s, null, b), substring(s, 2, 3),
    left(s, 2), right(s, 1), replace(s, 'a', '\'), md5(s), s like '%\%', s not like '_!%', s ilike 'stra%',
    starts_with(s, 'S'), contains(s, '''${x}'), s < 'é', ref = 'FFFFFFFF-0000-0000-0000-111111111111', "a `b"
from t order by s desc, id;
select id, day + 30, day - date '2020-01-01', day + interval 1 month, naive - interval '1 month 1 day 90 minutes',
    instant + interval 1 day, year(day), month(instant), hour(instant), extract(second from naive), dayofweek(day),
    extract(isodow from day), week(day), dayofyear(naive), quarter(day), date_trunc('month', day),
    date_trunc('week', instant), date_trunc('hour', naive), strftime(naive, '%Y-%m at %H'), instant::date,
    naive::timestamptz, instant > '2022-11-06 07:00:00', naive < day, date_diff('day', day, date '2027-01-01'),
    instant < now() - interval 1 hour, date_part('year', day)
from t order by day nulls first, id;
select b, count(*), count(distinct i), count(gap), sum(i), sum(d), sum(u), avg(i), avg(d), min(s), max(f), max(ref),
    sum(i) // 2, count(*) filter (i > 0), sum(d) filter (where id > 9), count_if(i > 0), bool_or(i > 0), var_pop(id)
from t group by all order by all;
select id, row_number() over (order by i, id), rank() over (partition by b order by i desc), lag(d, 1, 0) over (order by id),
    sum(d) over (order by id rows between 1 preceding and current row), avg(i) over (partition by b),
    last_value(s) over (order by id), ntile(2) over (order by id)
from t qualify row_number() over (order by id) < 5 order by -id limit 3 offset 1;
with t as (select id, i as n from main.t), kept(id, m) as (select id, n + 1 from t where n is not null)
select *, (select max(n) from t) as top from kept full join t using (id) anti join empty on m = empty.n order by id;
select id, i in (select j from t), j not in (select i from t where i > 0), exists (from t as o where o.i < t.i)
from t where id in (select id from t where id > 1) order by 1;
select i + 1 as i, sum(j) as j, j + 1 as k from (select i, id as j from t) group by i, k having sum(j) > 1 order by -i, k;
select distinct i from t union all select d from t union select 1 order by 1 desc limit 6;
select id, _seq, _end_seq, _end_op, _valid_to, late from history.t order by id, _seq, _end_seq;
select i from t union select j from t intersect select 2 except select 0 order by 1;
select count(*), sum(n), avg(n) from empty;
