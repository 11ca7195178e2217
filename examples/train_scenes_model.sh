#!/usr/bin/env bash
# Make a classifier like rsnas/models/scenes.onnx, and write it to FOLDER. Repeat it to resume.
# Usage: RSNAS_DATA=... train_scenes_model.sh FOLDER [MAX_LATENCY]
# It downloads the weights of MobileNetV2. MAX_LATENCY is in ms per image, and should be half of
# that net's on your machine, which `python -m benchmarks.scenes` prints.
set -euo pipefail
folder=$1
max_latency=${2:-0.31}
data=("$RSNAS_DATA/scenes/eurosat" --resolution 10 --resume)

rsnas search "${data[@]}" --max-params 1M --max-latency "$max_latency" --precision fp32 \
  --time 6m -o "$folder/search"
rsnas train "${data[@]}" --arch "$folder/search" --time 6m -o "$folder/run"

rsnas export "$folder/run" --precision fp32 --overwrite -o "$folder/scenes.onnx" --description \
  "Land use and land cover in RGB imagery of 10 m, in squares of 64 pixels. It knows only \
Sentinel-2 imagery of Europe, in 8 bits. Trained on 9,000 images of EuroSAT (Helber et al. 2019; \
MIT licence), which contains Copernicus Sentinel data. It is pruned from MobileNetV2 (Sandler et \
al. 2018), whose weights were learned on ImageNet, whose images have terms of their own."
