#!/usr/bin/env bash
# Run the search that found --arch rbpc, on one core. A time budget is not exactly reproducible.
# Usage: RSNAS_DATA=... find_default_net.sh FOLDER
set -euo pipefail

OMP_NUM_THREADS=1 rsnas search "$RSNAS_DATA/buildings/mixed" --time 1h --max-params 250k \
    --batch-size 8 -o "$1"
