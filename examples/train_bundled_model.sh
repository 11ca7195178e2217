#!/usr/bin/env bash
# Train a model like rsnas/models/buildings.onnx, as FOLDER/buildings.onnx. Repeat it to resume.
# Usage: RSNAS_DATA=... train_bundled_model.sh FOLDER [TIME]
set -euo pipefail
folder=$1 time=${2:-45m} data=$RSNAS_DATA/buildings
tiling=(--resolution 0.3 --size 512 --val-share 0.1 --skip-existing)

rsnas tile "$data/mixed/train/images" --labels "$data/mixed/train/labels" "${tiling[@]}" \
  -o "$folder/mixed" > /dev/null
rsnas tile "$data/banepa/train.tif" --labels "$data/banepa/footprints.geojson" "${tiling[@]}" \
  -o "$folder/banepa"

# Banepa is small, but only its labels part touching houses, so its training tiles count six times.
mkdir -p "$folder/both"
cp -rlf "$folder"/mixed/{dataset.json,train,val} "$folder/banepa/val" "$folder/both"
for tile in "$folder"/banepa/train/*/*.tif; do
  part=$folder/both/train/$(basename "$(dirname "$tile")")
  mkdir -p "$part"
  for copy in 1 2 3 4 5 6; do ln -f "$tile" "$part/banepa${copy}_$(basename "$tile")"; done
done

description='Buildings in RGB imagery of 0.8 m and finer. Trained on the 794 training tiles of
"Buildings Instance Segmentation" (Roboflow Universe, 2023) and on the west of Banepa, Nepal (imagery:
Humanitarian OpenStreetMap Team / OpenAerialMap, CC BY 4.0; footprints: OpenStreetMap contributors,
ODbL).'

# A process for each core gets through more crops than one process with a thread for each.
torchrun --standalone --nproc-per-node 2 -m rsnas train "$folder/both" --arch rbpc --recipe robust \
  --crop-size 192 --batch-size 8 --time "$time" --resume -o "$folder/run"
rsnas export "$folder/run" --description "${description//$'\n'/ }" --overwrite \
  -o "$folder/buildings.onnx"
