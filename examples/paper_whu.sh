#!/usr/bin/env bash
# Run RBPC-NAS on the aerial WHU Building dataset, with its published recipe but the building loss
# of rsnas. It needs a GPU and about a day. Run it again to resume.
# Usage: paper_whu.sh WHU FOLDER [OPTION...]
# WHU holds train/, val/ and test/, each with image/ and label/. Options go to search and train.
set -euo pipefail
whu=$(realpath "$1") folder=$2
shift 2

for split in train val test; do
  mkdir -p "$folder/dataset/$split"
  ln -sfn "$whu/$split/image" "$folder/dataset/$split/images"
  ln -sfn "$whu/$split/label" "$folder/dataset/$split/labels"
done
cd "$folder"

rsnas search dataset/ --space paper --recipe paper --resume -o search/ "$@"
rsnas train dataset/ --arch search/ --resolution 0.3 --recipe paper --resume -o run/ "$@"
rsnas export run/ -o model.onnx --overwrite
# The paper's 90.93 is mean_iou, over background and building.
rsnas evaluate model.onnx --truth dataset/
