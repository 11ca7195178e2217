#!/usr/bin/env bash
# Train a model like rsnas/models/buildings.onnx, as FOLDER/buildings.onnx. Repeat it to resume.
# Usage: RSNAS_DATA=... train_bundled_model.sh FOLDER [TEACHER_TIME [TIME]]
# Needs jq, and downloads the weights of a ConvNeXt.
set -euo pipefail
folder=$1 teacher_time=${2:-40m} time=${3:-80m} data=$RSNAS_DATA/buildings
tiling=(--resolution 0.3 --size 512 --val-share 0.1 --skip-existing)

rsnas tile "$data/mixed/train/images" --labels "$data/mixed/train/labels" "${tiling[@]}" \
  -o "$folder/mixed" > /dev/null
rsnas tile "$data/banepa/train.tif" --labels "$data/banepa/footprints.geojson" "${tiling[@]}" \
  -o "$folder/banepa"

# Banepa is small, but only its labels separate touching houses, so it is oversampled six times.
mkdir -p "$folder/both"
cp -rlf "$folder"/mixed/{dataset.json,train,val} "$folder/banepa/val" "$folder/both"
for tile in "$folder"/banepa/train/*/*.tif; do
  part=$folder/both/train/$(basename "$(dirname "$tile")")
  mkdir -p "$part"
  for copy in 1 2 3 4 5 6; do ln -f "$tile" "$part/banepa${copy}_$(basename "$tile")"; done
done

rsnas train "$folder/both" --arch timm:convnext_tiny.fb_in22k_ft_in1k --crop-size 224 \
  --batch-size 4 --learning-rate 0.0007 --time "$teacher_time" --resume -o "$folder/teacher"

# A process for each core gets through more crops than one process with a thread for each.
torchrun --standalone --nproc-per-node 2 -m rsnas train "$folder/both" --teacher "$folder/teacher" \
  --arch "$(dirname "$0")/bundled_net.json" --recipe robust --crop-size 192 --batch-size 8 \
  --time "$time" --resume -o "$folder/run"

model=$folder/buildings.onnx
rsnas export "$folder/run" --compact --overwrite -o "$model" > /dev/null
iou() { rsnas evaluate "$model" --truth "$data/$1" | jq '.iou.building * 100 | round / 100'; }
mixed=$(iou mixed) whu=$(iou whu)

description="Buildings in RGB imagery of 0.9 m and finer. Trained on the training tiles of
'Buildings Instance Segmentation' (Roboflow Universe, 2023) and on the west of Banepa, Nepal
(imagery: Humanitarian OpenStreetMap Team / OpenAerialMap, CC BY 4.0; footprints: OpenStreetMap
contributors, ODbL). The first set's licence is reported as CC BY 4.0, but part of it resembles the
Inria set (Maggiori et al. 2017), and the terms of its imagery are not established. Its teacher
started from ConvNeXt weights (Liu et al. 2022) that were learned on ImageNet, whose images have
terms of their own. Building IoU: $mixed on the first set's test tiles, and $whu on 17 tiles of WHU
Building, a set that it was not trained on. It takes some paved yards, turning circles, pools and
lorries for buildings, merges some touching houses, misses dark roofs and houses under trees, and
is poor on panchromatic imagery."
rsnas export "$folder/run" --compact --description "${description//$'\n'/ }" \
  --overwrite -o "$model"
