#!/usr/bin/env bash
# `make demo`: a small shop through the toolkit. It starts afresh each time, in PARENT/demo (by default build/demo).
set -euo pipefail
data=$(cd "$(dirname "$0")" && pwd)
folder=${1:-$data/../build}/demo
unset RTDW_WAREHOUSE
rm -rf "$folder"
mkdir -p "$folder"
cd "$folder"
cp "$data"/shop.{py,sql} "$data"/visits.py .

bold='' plain=''
if [[ -t 1 && -z ${NO_COLOR:-} ]]; then bold=$'\e[1m' plain=$'\e[0m'; fi

# step WORDS LINE...: say what comes next, then show and run each command line.
step() {
    printf '\n# %s\n' "$1"
    shift
    for line in "$@"; do
        printf '%s$ %s%s\n' "$bold" "$line" "$plain"
        eval "$line"
    done
}

sales="'select city, count(*) as orders, sum(total) as sales from orders group by city order by sales desc'"

step "A shop keeps its orders in SQLite." \
    'python shop.py open shop.db'

step "Capture takes a snapshot, and load puts it in ./warehouse." \
    'rtdw-capture "sqlite://$PWD/shop.db" --install-triggers | rtdw-load' \
    "rtdw-query --format table $sales"

step "A sweep moves the rows into Parquet. This one also gives the moment a name." \
    'rtdw-sweep --freeze opening'

step "The shop takes, ships and cancels orders. Its changes are lines of JSON, and looking at them uses nothing up." \
    'python shop.py trade shop.db --orders 200' \
    "rtdw-capture \"sqlite://\$PWD/shop.db\" | grep '\"_table\":\"orders\"' | tail -n 3"

step "Load them. The second run finds nothing new, so nothing is doubled." \
    'rtdw-capture "sqlite://$PWD/shop.db" | rtdw-load' \
    'rtdw-capture "sqlite://$PWD/shop.db" | rtdw-load'

step "Compare the warehouse with the shop, row by row." \
    'rtdw-capture "sqlite://$PWD/shop.db" --verify && echo They agree.'

step "A query sees the swept rows and the new changes as one table." \
    "rtdw-query --format table $sales"

step "The past is still there: the whole shop at the opening, and every version of an order." \
    "rtdw-query --format table --as-of opening 'select count(*) as orders, sum(total) as sales from orders'" \
    "rtdw-query --format table 'select id, status, _seq, _valid_from, _valid_to from history.orders where id = 1900 order by _seq'"

step "A sweep never changes an answer." \
    'rtdw-sweep' \
    "rtdw-query --format table $sales"

step "The log of changes outlives the sweep: an order's life, and then what a named cursor has not yet seen." \
    "rtdw-tail orders --from start --where 'id = 1900' --format text" \
    'rtdw-tail --cursor audit | wc -l' \
    'rtdw-tail --cursor audit --rows-only | wc -l'

step "Status shows the lag and the partitions. For cron, --check prints only problems." \
    'rtdw-status --format table' \
    'rtdw-status --check --max-lag 1h'

step "Stage writes flat files for a batch system: all the orders first, then each change once, with a manifest." \
    'rtdw-stage outbox orders --mode full' \
    'python shop.py trade shop.db --orders 2' \
    'rtdw-capture "sqlite://$PWD/shop.db" | rtdw-load' \
    'rtdw-stage outbox orders' \
    'ls outbox' \
    'head -n 4 outbox/orders.000002.csv'

cat > rules.sql <<'SQL'
select * replace (mask(code) as code) from customers;
-- name: large_orders
select id, country, total from orders join countries using (city) where total > 100;
SQL
printf '%s\n' city,country Lisbon,Portugal Oslo,Norway > countries.csv
step "Rules in SQL mask, join, filter and rename on the way. Here they feed a second warehouse, for a partner." \
    'cat rules.sql' \
    'rtdw-tail customers orders --from start | RTDW_MASK_KEY=demo rtdw-transform -q rules.sql --lookup countries=countries.csv | rtdw-load -w partner' \
    "rtdw-query -w partner --format table 'from customers order by id limit 2; select country, count(*) as orders from large_orders group by 1 order by 1'"

echo '{"id": 1, "member_id": 7}' > visits.ndjson
echo '{"id": 7, "city": "Oslo"}' > members.ndjson
step "Two sources merge into one stream, in which a visit waits for its member." \
    'rtdw-order -w club <(rtdw-capture -w club visits.ndjson) <(rtdw-capture -w club members.ndjson) --reference visits.member_id=members.id | rtdw-load -w club' \
    "rtdw-query -w club --format table 'select m._seq as member_seq, v._seq as visit_seq from history.members m join history.visits v on member_id = m.id'"

cat > standing.sql <<'SQL'
-- name: unshipped
select city, count(*) as orders, sum(total) as value from orders where status = 'placed' group by city;
-- name: backlog
select sum(orders) as orders, max(value) as largest from unshipped;
SQL
step "Standing queries print their results, then only what changes: live with -f, or here from a cursor." \
    'cat standing.sql' \
    'rtdw-watch -q standing.sql --cursor board --format text' \
    'python shop.py trade shop.db --orders 3' \
    'rtdw-capture "sqlite://$PWD/shop.db" | rtdw-load' \
    'rtdw-watch -q standing.sql --cursor board --format text'

step "An aggregate keeps sales by city at several grains. It has the newest orders even before its next run." \
    "rtdw-agg add sales 'select city, sum(total) as sales, count(*) as orders from orders group by city' --time ordered_at --grain 15m,1h,1d" \
    'python shop.py trade shop.db --orders 5' \
    'rtdw-capture "sqlite://$PWD/shop.db" | rtdw-load' \
    "rtdw-query --format table 'select sum(orders) as aggregated, (select count(*) from orders) as in_detail from agg.sales_1d'" \
    'rtdw-agg run' \
    'rtdw-agg show sales --grain 1h --format chart'

step "A query on the detail is now answered from the aggregate, and today can be set beside the same part of yesterday." \
    "rtdw-query --explain --format table $sales 2>&1" \
    "rtdw-query --format table 'select bucket, is_open, sum(sales) as so_far from agg.sales_1d_to_date group by all order by bucket'"

mkdir drop
printf '%s\n' 'zip;parcels;fee' '10001;3;4,50' '00501;1;12,00' > drop/monday.csv
step "Files come the same way. Each line of a drop folder is loaded once, and postcodes keep their zeros." \
    'cat drop/monday.csv' \
    'rtdw-capture drop --table deliveries --decimal-comma | rtdw-load' \
    'rtdw-capture drop --table deliveries --decimal-comma | rtdw-load' \
    "rtdw-query --format table 'from deliveries'"

step "Five weeks of visits to the shop's site, in which Oslo drifts up and Berlin drops out. A cursor reports each once." \
    'python visits.py | rtdw-load --table visits' \
    "rtdw-agg add site 'select city, count(*) as visits from visits group by city' --time seen_at --grain 1h" \
    'rtdw-trend site --cursor alerts --format chart' \
    'rtdw-trend site --cursor alerts | wc -l'

echo 'Welcome back to {{ city }}: you have {{ orders }} orders with us.' > hello.txt
step "The cache keeps answers as files: a greeting for each customer, in time or else a default, and a report." \
    "rtdw-cache add hello 'select any_value(city) as city, count(*) as orders from orders where customer_id = \$id' --template hello.txt --default 'Welcome!'" \
    "rtdw-cache add sales 'select city, status, sum(total) as sales from static.orders group by all' --format html" \
    'rtdw-cache run' \
    'rtdw-cache get hello id=7' \
    'rtdw-cache get hello id=99999 --guaranteed 200ms 2>&1' \
    'rtdw-cache list --format table' \
    'ls warehouse/cache/sales'

step "A mart is built from what is swept, and copied to a file that any tool can open. A run skips what has not changed." \
    'rtdw-sweep' \
    "rtdw-mart add by_city 'select city, count(*) as orders, sum(total) as sales from orders group by city' --sort 'sales desc' --to reports.sqlite" \
    "rtdw-mart add order_copy 'from orders' --partition status --to lake" \
    'rtdw-mart run' \
    "rtdw-query --format table 'from mart.by_city limit 3'" \
    'ls reports.sqlite lake/order_copy'

step "Ready-made models need no SQL: orders joined to customers as they were then, and how long each order stayed in each state." \
    'rtdw-mart dimension customer customers --type2 city --latest' \
    'rtdw-mart facts ordered orders --time ordered_at --dimension customer=customer_id --latest' \
    "rtdw-query --format table 'select c.city, sum(total) as sales from mart.ordered join mart.customer c using (customer_key) group by 1 order by 2 desc limit 3'" \
    'rtdw-mart states stays orders --state status --latest' \
    "rtdw-query --format table 'select id, status, entered_at, seconds, next_status from mart.stays where id = 1900 order by stays_key'"

cat > alerts.toml <<'TOML'
[reroute]
where = "city = 'Chicago' and heavy >= 2"
on = ["enter"]
command = "sed 's/^/rerouting: /'"

[supervisor]
where = "city = 'Chicago' and heavy >= 2"
after = "1s"
command = "sed 's/^/still delayed: /'"
TOML
rm -rf alerts.spool
printf '{"id": %d, "city": "Chicago", "weight": %d}\n' 1 150 2 40 3 210 > delayed.ndjson
alert="rtdw-watch 'select city, count(*) as heavy from delayed where weight > 100 group by city' | rtdw-dispatch alerts.toml --stdin"
step "Dispatch turns results into actions: heavy packages delayed in Chicago are rerouted once, and a supervisor hears if it persists." \
    'cat alerts.toml' \
    'rtdw-load delayed.ndjson --key id' \
    "$alert" \
    'sleep 1' \
    "$alert"

step "A sweep can also keep each table and its history as Delta Lake tables, for Spark, Trino and the rest." \
    'rtdw-sweep --publish delta' \
    'ls delta delta/history'

step "A customer who asks to be forgotten leaves history, the marts and the disk. The copies out of reach are listed." \
    "rtdw-admin erase customers --where 'id = 7' --wait 0" \
    "rtdw-query --format table 'select count(*) as versions from history.customers where id = 7'"

step "A backup is a working warehouse, and the next one copies only what is new." \
    'rtdw-admin backup backup' \
    'rtdw-admin check -w backup && echo It is sound.'

# Steps for further commands go above this line.
printf '\n# To go on by yourself:\nexport PATH=%q:$PATH RTDW_WAREHOUSE=%q\n' "$(dirname "$(command -v rtdw)")" "$PWD/warehouse"
