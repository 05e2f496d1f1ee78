#!/bin/bash
# Rebuild the built-in model from simulated traffic alone. The same version gives the same bytes.
set -euo pipefail
iotctl simulate --sites 1500 | iotctl train | iotctl export -o "${1:-iotctl/inference/builtin.onnx}"
