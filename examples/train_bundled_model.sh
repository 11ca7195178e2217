#!/usr/bin/env bash
# Train a model like rsnas/models/buildings.onnx, and replace it.
# Usage: RSNAS_DATA=... train_bundled_model.sh FOLDER
set -euo pipefail
run=$1 model=$(dirname "$0")/../rsnas/models/buildings.onnx

description='Buildings in RGB imagery of about 0.3 m. Trained on the 794 training tiles of
"Buildings Instance Segmentation" (Roboflow Universe, 2023), whose licence is reported as CC BY 4.0.
Part of it resembles the Inria set (Maggiori et al. 2017), and the terms of the imagery itself are
not established. Its masks merge touching buildings, so this model parts dense blocks poorly.'

rsnas train "$RSNAS_DATA/buildings/mixed" --resolution 0.3 --arch rbpc --time 7m -o "$run"
rsnas export "$run" --description "${description//$'\n'/ }" -o "$model" --overwrite
