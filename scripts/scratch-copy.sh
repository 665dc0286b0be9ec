# Sourced by the checks: moves to a temporary clone, so that their builds leave the checkout alone.
repo=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
git clone -q "$repo" "$work/source"
cd "$work/source"
export PATH="$repo/.venv/bin:$PATH" PYTHONPATH="$PWD"
