#!/usr/bin/env bash
# One prediction on every host of a Cloud TPU slice, each of which has this clone in ~/launch:
#   scripts/example-tpu-pod.sh NAME ZONE --config gpt-j-6b "The lighthouse keeper said"
set -euo pipefail
name=$1 zone=$2
shift 2

listed=$(gcloud compute tpus tpu-vm describe "$name" --zone "$zone" --format 'value(networkEndpoints[].ipAddress)')
IFS=';' read -ra addresses <<<"$listed"

workers=()
for worker in "${!addresses[@]}"; do
    # Quoted for the far shell, so that a prompt stays text.
    printf -v remote '%q ' launch/scripts/launch predict --coordinator "${addresses[0]}:8476" \
        --processes "${#addresses[@]}" --process-id "$worker" "$@"
    gcloud compute tpus tpu-vm ssh "$name" --zone "$zone" --worker "$worker" --command "$remote" &
    workers+=($!)
done
status=0
for worker in "${workers[@]}"; do
    wait "$worker" || status=$?
done
exit "$status"
