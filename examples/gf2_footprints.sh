#!/usr/bin/env bash
# Orthorectify raw GF-2 packages into OUT/ortho, and write their footprints to OUT/footprints.
# Usage: gf2_footprints.sh PACKAGES DEM OUT [--geoid GEOID] [OPTIONS OF SEGMENT...]
# Most DEMs, such as SRTM and Copernicus, need --geoid egm96.
set -euo pipefail
packages=$1 dem=$2 out=$3
shift 3

# The options for raw imagery go to tile, and all others to segment.
ortho=(--dem "$dem") options=(--skip-existing)
while (($#)); do
    case $1 in
        --geoid | --crs) ortho+=("$1" "$2") && shift ;;
        --geoid=* | --crs=*) ortho+=("$1") ;;
        *) options+=("$1") ;;
    esac
    shift
done

rsnas tile "$packages" "${ortho[@]}" --whole -o "$out/ortho" --skip-existing |
    jq -r '.output // empty' |
    rsnas segment - -o "$out/footprints" "${options[@]}" |
    jq -r '.vectors // empty'
