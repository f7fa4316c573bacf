#!/usr/bin/env bash
# Installs the last commit as a user would, outside the checkout, and runs a study with and without a network.
# With arguments, such as torch==2.11.0, those versions replace the ones in constraints.txt.
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
pins=("$@")
[ $# -gt 0 ] || pins=("$(grep '^torch==' "$repository/constraints.txt")")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

git clone -q "$repository" source
"${PYTHON:-python3}" -m venv environment
PATH=$work/environment/bin:$PATH
pip wheel -q --no-deps ./source
rm -rf source
printf 'model = "demo"\nseeds = [0]\ntemplates = ["t1"]\ncounts = [2, 16]\nq_cells = "headline"\n' > study.toml

pip install -q --no-compile "${pins[@]}" mechinterp-*.whl
pip list 2>/dev/null | grep -E '^(torch|transformers) '
mechinterp run study.toml --out from-wheel
mechinterp flow layouts small
{ mechinterp run --model piper 2>&1 || true; } | grep -F 'pip install ".[piper]"'
{ mechinterp run study.toml --executor ray 2>&1 || true; } | grep -F 'pip install ".[ray]"'

pip uninstall -q -y mechinterp
pip install -q --no-compile "${pins[@]}" "mechinterp[bayes,piper,ray] @ git+file://localhost$repository"
# A closed port on this machine stands in for the Hub, as when the network is down.
HF_ENDPOINT=http://127.0.0.1:9 NO_PROXY=127.0.0.1 mechinterp run study.toml --out from-git
cmp from-wheel/takes.csv from-git/takes.csv
python -c "import numpyro, onnxruntime, ray"
echo "Installed from a wheel and from git; both ran, with the same takes."
