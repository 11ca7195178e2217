#!/usr/bin/env bash
# Run the whole pipeline on a synthetic town, from tiling to evaluation. It needs the train extra.
# Usage: tour.sh [FOLDER [SEARCH_TIME [TRAIN_TIME]]]
set -euo pipefail
folder=${1:-tour} search_time=${2:-2m} train_time=${3:-2m}

python "$(dirname "$0")/draw_town.py" "$folder"
cd "$folder"

set -x
rsnas tile train.tif --labels footprints.geojson --resolution 0.25 -o tiles/ --overwrite
rsnas search tiles/ --time "$search_time" --max-params 250k -o search/ --overwrite
rsnas train tiles/ --arch search/best.json --time "$train_time" -o run/ --overwrite
rsnas export run/ -o model.onnx --overwrite
rsnas segment test.tif -m model.onnx --preview -o out/ --overwrite
rsnas evaluate out/test.gpkg --truth footprints.geojson
set +x

echo "These scores are SYNTHETIC: a drawn town is far easier than real imagery." >&2
echo "The result over the image: $folder/out/test.preview.png" >&2
