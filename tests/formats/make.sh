#!/usr/bin/env bash
# make.sh N: keep a small warehouse of the current format as N.tar.gz, with its answers. Run it once for each format.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
[[ ! -e $here/$1.tar.gz ]] || { echo "$1.tar.gz is kept for good." >&2; exit 1; }
unset RTDW_WAREHOUSE
cd "$(mktemp -d)"
trap 'rm -r "$PWD"' EXIT

change() { # AFTER POSITION LINE...
    printf '%s\n' "{\"_op\":\"open\",\"_source\":\"shop\",\"_after\":$1}" "${@:3}" \
        "{\"_op\":\"commit\",\"_source\":\"shop\",\"_pos\":\"$2\"}" | rtdw-load
}
order() { echo "{\"_table\":\"orders\",\"_tx\":$1,\"_ts\":\"2026-12-0$1T12:00:00Z\",$2}"; }

change null 1 \
    '{"_op":"schema","_table":"orders","key":["id"],"columns":{"id":"integer","city":"text","total":"decimal(9,2)","at":"timestamptz","old":"text"}}' \
    "$(for id in $(seq 40); do order 1 "\"id\":$id,\"city\":\"c$((id % 3))\",\"total\":\"$id.50\",\"at\":\"2026-12-01T0$((id % 9)):00:00Z\",\"old\":\"x\""; done)"
rtdw-load --table kinds <<'END'
{"_op":"schema","columns":{"u":"uuid","j":"json","l":"integer[]","b":"blob","i":"interval","h":"hugeint","d":"double","t":"time"}}
{"u":"0b9c2f6e-5d1a-4c3b-8e7f-2a6d4c8b1e90","j":{"a":[1]},"l":[1,null],"b":"AP8=","i":"1 month","h":"170141183460469231731687303715884105727","d":"NaN","t":"09:00:00"}
END
printf '%s\n' '{"n":1}' '{"n":1}' '{"n":2}' '{"n":"bad"}' | rtdw-load --table bag 2> /dev/null || (($? == 65))
echo '{"a":1,"b":2}' | rtdw-load --table rekeyed --key a
rtdw-agg add sales 'select city, count(*) as n, sum(total) as total, max(total) as top from orders group by city' --time at --grain 1h,1d
rtdw-sweep --freeze first
rtdw-tail orders --cursor audit > /dev/null

change '"1"' 2 "$(for id in $(seq 10); do order 2 "\"id\":$id,\"city\":\"c9\",\"total\":\"1.00\",\"at\":\"2026-12-02T00:00:00Z\""; done)"
printf '%s\n' '{"_op":"schema","key":["b"]}' '{"a":3,"b":4}' | rtdw-load --table rekeyed --replace
echo '{"_op":"delete","n":1}' | rtdw-load --table bag
rtdw-sweep
rtdw-admin erase orders --where 'id = 40' --wait 0 > /dev/null
change '"2"' 3 "$(order 3 '"_op":"delete","id":11')"
rtdw-sweep
rtdw-mart add by_city 'select city, count(*) as n from orders group by city'
rtdw-mart dimension order_dim orders --type2 city
rtdw-cache add totals 'select sum(total) as total from orders where city = $city'
change '"3"' 4 \
    '{"_op":"schema","_table":"orders","key":["id"],"columns":{"id":"bigint","city":"text","total":"decimal(12,2)","at":"timestamptz","new":"boolean"}}' \
    "$(order 4 '"id":5000000000,"city":"c9","total":"2.25","at":"2026-12-04T00:00:00Z","new":true')"

bash -e "$here/ask.sh" > "$here/$1.answers"
tar --create --gzip --file "$here/$1.tar.gz" --owner 0 --group 0 --numeric-owner warehouse
