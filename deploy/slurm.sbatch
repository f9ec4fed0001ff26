#!/usr/bin/env bash
#SBATCH --job-name=stepgate
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=04:00:00
#
# Runs a command on every task, and a debug server on the job's first node:
#     sbatch deploy/slurm.sbatch python train.py
# Submit it from a folder that all nodes share.
set -euo pipefail
(($#)) || { echo "Give a command: sbatch slurm.sbatch python train.py" >&2; exit 2; }

folder="$PWD/stepgate-$SLURM_JOB_ID"
unset STEPGATE_TOKEN
stepgate token "$folder/tokens" >/dev/null

# Port 0 takes a free port, so jobs that share a node do not collide.
rm -f "$folder/port"  # A requeued job has the same folder.
stepgate serve --listen "${LISTEN_HOST:-0.0.0.0}:0" --token-file "$folder/tokens/console.token" \
    --no-hold --dir "$folder/recording" --log-file "$folder/server.log" \
    --port-file "$folder/port" >"$folder/server.out" </dev/null &
server=$!
trap 'kill "$server" 2>/dev/null && wait "$server" || true' EXIT

for _ in $(seq 600); do
    if [[ -e $folder/port ]] || ! kill -0 "$server" 2>/dev/null; then break; fi
    sleep 0.1
done

if ! port=$(cat "$folder/port" 2>/dev/null); then
    echo "The debug server did not start. The job runs without it." >&2
    srun "$@"
else
    address="${LISTEN_HOST:-$(hostname)}:$port"
    echo "To debug: stepgate attach $address --token-file $folder/tokens/console.token"
    STEPGATE_TOKEN_FILE="$folder/tokens/worker.token" srun stepgate run --debugger "$address" -- "$@"
fi
