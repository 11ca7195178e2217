#!/usr/bin/env bash
# Find the footprints in a folder of scenes, and print a table of their counts.
# Run it again to resume.
# Usage: batch.sh SCENES OUT [OPTIONS OF SEGMENT...]
set -euo pipefail
scenes=$1 out=$2
shift 2

rsnas segment "$scenes" -o "$out" --skip-existing "$@" |
    jq -r '[.input, .status, .polygons // .error] | @tsv'
