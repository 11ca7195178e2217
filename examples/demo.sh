#!/usr/bin/env bash
# Find the buildings of a synthetic town with the bundled model.
# Usage: demo.sh [FOLDER]
set -euo pipefail
folder=${1:-demo}

python "$(dirname "$0")/draw_town.py" "$folder"
cd "$folder"

set -x
rsnas segment test.tif --preview -o out/ --overwrite
{ set +x; } 2> /dev/null

echo "The town is drawn, not photographed. Its footprints are in $folder/out/test.gpkg." >&2
echo "Look at $folder/out/test.preview.png" >&2
