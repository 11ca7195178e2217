#!/usr/bin/env bash
# Run RBPC-NAS as published, on GID's five classes. It needs a GPU and about a day. Run it again to
# resume.
# Usage: paper_gid.sh GID FOLDER [OPTION...]
# GID holds image_RGB/ and label_5classes/. Options go to search and train.
# The paper's selection of 12,000 tiles is unpublished. Here every sixth scene is in the test set,
# and 20% of the remaining area is the validation set. That gives the paper's proportions, and no
# test scene is seen in training.
set -euo pipefail
gid=$(realpath "$1") folder=$2
shift 2

mkdir -p "$folder"/{scenes,held-out/images,held-out/labels}
cd "$folder"
number=0
for scene in "$gid"/image_RGB/*.tif; do
  if ((number++ % 6 == 0)); then
    ln -sf "$scene" held-out/images/
    ln -sf "$gid/label_5classes/$(basename "$scene" .tif)_label.tif" held-out/labels/
  else
    ln -sf "$scene" scenes/
  fi
done

rsnas tile scenes/ --labels "$gid/label_5classes" --classes gid5 --skip-existing -o tiles/
rsnas search tiles/ --space paper --recipe paper --resume -o search/ "$@"
rsnas train tiles/ --arch search/ --recipe paper --resume -o run/ "$@"
rsnas export run/ -o model.onnx --overwrite
# The paper's 69.53 is a mean_iou, but may count unlabelled pixels as a sixth class, as NAS-HRIS
# does.
rsnas evaluate model.onnx --truth held-out/ --classes gid5
