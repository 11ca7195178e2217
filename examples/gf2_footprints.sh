#!/usr/bin/env bash
# Orthorectify raw GF-2 packages into OUT/ortho, and write their footprints to OUT/footprints.
# Usage: gf2_footprints.sh PACKAGES DEM OUT [OPTIONS OF SEGMENT...]
set -euo pipefail
packages=$1 dem=$2 out=$3
shift 3

rsnas tile "$packages" --dem "$dem" --whole -o "$out/ortho" --skip-existing |
    jq -r '.output // empty' |
    rsnas segment - -o "$out/footprints" --skip-existing "$@" |
    jq -r '.vectors // empty'
