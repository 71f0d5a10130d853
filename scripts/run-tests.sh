#!/bin/bash
# Run all that CI runs, in two lanes. Tests that depend on timing mostly wait, so they go first and one at a
# time, while lint and the tests that need no job or server fill the gaps at a lower priority.
set -u
logs=$(mktemp -d)
trap 'rm -rf "$logs"' EXIT

part() {
    local name=$1
    shift
    "$@" >"$logs/$name" 2>&1
    local status=$?
    printf '\n### %s: exit status %d, at %d s\n%s\n' "$name" $status $SECONDS "$(cat "$logs/$name")"
    [ $status = 0 ] || echo "$name" >>"$logs/failed"
}

tests=(pytest -q -p no:cacheprovider --tb=short --durations=10 -m)
in_ci="not gpu and not long"

{
    part lint nice -n 5 make -s lint
    part plain nice -n 5 "${tests[@]}" "not live and not quiet and $in_ci"
} &
part quiet "${tests[@]}" "quiet and $in_ci"
part live "${tests[@]}" "live and not quiet and not light and $in_ci" --numprocesses=3 --dist=loadgroup --no-loadscope-reorder
part light "${tests[@]}" "light and $in_ci" --numprocesses=3 --dist=load --maxschedchunk=1
wait

if [ -e "$logs/failed" ]; then
    echo "Failed: $(xargs <"$logs/failed")"
    exit 1
fi
