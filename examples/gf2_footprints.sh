#!/usr/bin/env bash
# Raw GF-2 packages to orthoimages in OUT/ortho, and those to footprints in OUT/footprints.
# Usage: gf2_footprints.sh PACKAGES DEM OUT [OPTIONS OF SEGMENT...]
set -euo pipefail
packages=$1 dem=$2 out=$3
shift 3

rsnas tile "$packages" --dem "$dem" --whole -o "$out/ortho" --skip-existing |
    jq -r '.output // empty' |
    rsnas segment - -o "$out/footprints" --skip-existing "$@" |
    jq -r '.vectors // empty'
