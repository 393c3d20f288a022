#!/usr/bin/env bash
# Runs the GPU tests, the benchmark and the launch counts, and stops within nine minutes. Each writes to OUT as it runs.
# Usage: benchmarks/gpu.sh OUT
# Requires the core dependencies, pytest and pytest-xdist. The peer is flash-linear-attention, if it is installed.
set -u -o pipefail
output_directory=$(realpath -m "${1:?usage: benchmarks/gpu.sh OUT, where OUT is a new directory}")
cd "$(dirname "$0")/.."
if [ -e "$output_directory/tests.log" ]; then echo "error: $output_directory already holds results" >&2; exit 2; fi
python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'error: PyTorch sees no GPU')" || exit 2
mkdir -p "$output_directory"
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 OMP_NUM_THREADS=2

# run_until DEADLINE COMMAND...: stops COMMAND and its subprocesses DEADLINE seconds after this script started.
run_until() {
    local remaining=$(($1 - SECONDS))
    shift
    [ "$remaining" -gt 0 ] || return 124
    timeout --kill-after 3 "$remaining" "$@"
}

run_tests() {
    # The property tests would compile new kernels for each of their random head sizes.
    local selection=(-k "(cuda or triton or state_isolation) and not test_triton_resources and not test_wkv_properties") collection
    collection=$(run_until 120 python -m pytest --collect-only -q "${selection[@]}")
    # A test module is skipped if it needs a package that is not installed. Any other collection error is a failure.
    grep -E '^(ERROR|E  )' <<<"$collection"
    local unexpected_errors=$(grep '^E  ' <<<"$collection" | grep -cvE 'ModuleNotFoundError|MissingExtraError')
    local files=($(grep -oE '^tests/[^:]+::' <<<"$collection" | tr -d : | sort -u))
    run_until 240 python -m pytest --numprocesses 8 --dist worksteal --tb short -rfE -v --durations 10 \
        "${selection[@]}" "${files[@]}" && [ "$unexpected_errors" -eq 0 ]
}

bench=(python -m tokenmixers bench --device cuda --ops wkv7,wkv6,wkv4 --mixers goose,finch --seconds 0.2)
status=0

# The tests share the machine with compilation. Nothing is timed until all three have ended.
run_tests >"$output_directory/tests.log" 2>&1 &
tests_process=$!
run_until 240 python benchmarks/launch_counts.py --compile-only >>"$output_directory/bench.log" 2>&1 &
run_until 240 "${bench[@]}" --compile-only 2>&1 | tee -a "$output_directory/bench.log"
wait "$tests_process" || status=1
wait
echo "$SECONDS s: $(tail -n 1 "$output_directory/tests.log")"

run_until 490 "${bench[@]}" --out "$output_directory" 2>&1 | tee -a "$output_directory/bench.log" || status=1
echo "$SECONDS s: the benchmark has ended"
run_until 535 python benchmarks/launch_counts.py 2>>"$output_directory/bench.log" |
    tee "$output_directory/launches.md" || status=1
echo "$SECONDS s: exit status $status. Tests: $(tail -n 1 "$output_directory/tests.log")"
exit $status
