#!/bin/sh
# Prepare and train the five studies of docs/tasks.md, from the repository's root.
# Usage: scripts/run_language.sh SOURCE [SET ...]. Running it again resumes.
set -eu
source=${1:?usage: scripts/run_language.sh SOURCE [SET ...]}
shift
[ $# -gt 0 ] || set -- trec sst2 wnut17 cranfield multi30k
python scripts/prepare_language.py "$source" "$@"
for name; do
    # The published figures are for one thread: another count gives other bits.
    dlk-train "configs/$name.hjson" threads=1 --workers 1
done
