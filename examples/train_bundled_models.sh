#!/usr/bin/env bash
# Train models like the two in rsnas/models/, and write them to FOLDER. Repeat it to resume.
# Usage: RSNAS_DATA=... train_bundled_models.sh FOLDER [LARGE_TIME [TIME]]
# It downloads the weights of a ConvNeXt. PROCESSES is the number of cores or GPUs (default: 2).
set -euo pipefail
shopt -s extglob
folder=$1
large_time=${2:-90m}
time=${3:-150m}
examples=$(dirname "$0")
data=$RSNAS_DATA/buildings

tile() { rsnas tile --resolution 0.3 --size 512 --skip-existing "$@" > /dev/null; }
coco=$data/cities/annotations.json
tile "$data"/cities/images/!(Kharkiv*) --labels "$coco" -o "$folder/cities"
tile "$data"/cities/images/Kharkiv* --labels "$coco" -o "$folder/kharkiv"
tile "$data/banepa/train.tif" --labels "$data/banepa/footprints.geojson" -o "$folder/banepa"

# Banepa has under 1% of the pixels, but nearly all of the touching houses with separate labels.
# A process for each core gets through more crops than one process with a thread for each.
train() {
  torchrun --standalone --nproc-per-node "${PROCESSES:-2}" -m rsnas train \
    "$data/mixed" "$folder/cities" "$folder/banepa" "$data"/{accra,boston,desert} \
    --weights 31,42,8,6,10,3 --resolution 0.3,0.3,1,1 --val "$folder/kharkiv" \
    --recipe robust --resume "$@"
}
train --arch fpn --time "$large_time" -o "$folder/large"
train --arch wide --teacher "$folder/large" --refine-labels --crop-size 192 --batch-size 12 \
  --time "$time" -o "$folder/small"

description=$(tr '\n' ' ' < "$examples/bundled_models_description.txt")
export_model() { rsnas export --description "${description% }" --overwrite "$@"; }
export_model "$folder/large" --upsample-to 0.4 -o "$folder/buildings-large.onnx"
export_model "$folder/small" --upsample-to 0.5 --halo 128 -o "$folder/buildings.onnx"
