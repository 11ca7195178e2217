#!/usr/bin/env bash
# Run a batch on a Dask cluster of two workers on this machine. For a real cluster, give the
# scheduler an address on a private network, and start a worker on each node.
# Usage: [PORT=8786] cluster.sh SCENES OUT [OPTIONS OF SEGMENT...]
set -euo pipefail
scenes=$1 out=$2 port=${PORT:-8786}
shift 2
address=tcp://127.0.0.1:$port
private=(--host 127.0.0.1 --no-dashboard --dashboard-address 127.0.0.1:0)
# Stop the workers first, or they would hang while trying to unregister from the scheduler.
trap 'kill %2 %3 && wait %2 %3 || true; kill %1; wait' EXIT

dask scheduler "${private[@]}" --port "$port" >&2 &
for _ in 1 2; do
    dask worker "$address" "${private[@]}" --nthreads 1 --no-nanny >&2 &
done

rsnas segment "$scenes" -o "$out" --scheduler "$address" --threads 1 --skip-existing "$@"
