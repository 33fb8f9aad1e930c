#!/usr/bin/env bash
# `make demo-live`: the shop taking orders under the live screen, until Ctrl-C. It starts afresh in PARENT/demo-live.
set -euo pipefail
data=$(cd "$(dirname "$0")" && pwd)
folder=${1:-$data/../build}/demo-live
unset RTDW_WAREHOUSE
rm -rf "$folder"
mkdir -p "$folder"
cd "$folder"

python "$data/shop.py" open shop.db
rtdw-capture "sqlite://$PWD/shop.db" --install-triggers | rtdw-load

groups=()
stop() {
    for group in "${groups[@]}"; do kill -- "-$group" 2> /dev/null || true; done
    wait
    cat errors.log >&2
}
trap stop EXIT

# behind COMMAND...: run it in a process group of its own, so that all of it can be stopped.
behind() {
    set -m
    "$@" < /dev/null >> errors.log 2>&1 &
    set +m
    groups+=($!)
}
trade() { while true; do for rate in 10 25 60 120 60 25; do python "$data/shop.py" trade shop.db --rate $rate --orders $((rate * 2)); done; done; }
mirror() { rtdw-capture "sqlite://$PWD/shop.db" -f | rtdw-load; }
audit() { rtdw-tail -f orders --cursor audit > audit.ndjson; }
sweep() { while sleep 10; do rtdw-sweep; done; }
for job in trade mirror audit sweep; do behind $job; done

rtdw-status -f || (($? == 130))
