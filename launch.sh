#!/usr/bin/env bash
# ./launch.sh [ARGS]       runs `pipetrain ARGS`, after creating .venv and installing on first use
# ./launch.sh test [ARGS]  the same set-up with the test tools, then `pytest ARGS`
# PYTHON names the interpreter that .venv is made from.
set -euo pipefail

script=${BASH_SOURCE[0]}
root=$(CDPATH='' cd -- "$(dirname -- "$(readlink -f -- "$script" 2>/dev/null || echo "$script")")" && pwd -P)
venv=$root/.venv
python=$venv/bin/python

fail() {
  echo "launch.sh: $1" >&2
  exit "${2:-1}"
}

# What the last finished install was made from. A change to it, or a moved checkout, installs again.
fingerprint() {
  { echo "$root"; cat "$root/pyproject.toml" "$root/setup.py" "$root/constraints.txt"; } | cksum
}

is_installed() {
  [[ -x $python && ! -e $venv/.installing && $(cat "$venv/.installed-$1" 2>/dev/null) == "$(fingerprint)" ]]
}

install() {
  local extra=$1 base=${PYTHON:-python3} repair=
  mkdir -p "$venv"
  # The nodes of a cluster share the checkout and start together. One installs while the others wait.
  exec 9>>"$venv/.install-lock"
  if command -v flock >/dev/null; then flock 9 || true; fi
  if is_installed "$extra"; then return; fi

  if [[ -e $venv/.installing ]]; then
    echo "The last install did not finish, so every package is installed afresh."
    repair=--ignore-installed
  fi
  if ! "$python" -m pip --version >/dev/null 2>&1; then
    "$base" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
      fail "pipetrain needs Python 3.11 or newer. Name one, as in PYTHON=python3.12 ./launch.sh"
    # A venv cut short has half a pip, and one whose interpreter is gone has dead links to it.
    rm -rf "$venv"/bin/python* "$venv"/lib/python*/site-packages/pip{,-[0-9]*}
    "$base" -m venv "$venv" || fail "could not create $venv. On Debian and Ubuntu, install python3-venv."
  fi
  echo "Installing pipetrain into $venv. This takes a few minutes, once."
  touch "$venv/.installing"
  (cd "$root" && "$python" -m pip install --disable-pip-version-check $repair -c constraints.txt -e ".[$extra]") ||
    fail "the install failed; pip's reason is above. Run the same command to try again."
  fingerprint | tee "$venv/.installed-all" >"$venv/.installed-$extra"
  rm "$venv/.installing"
}

set_up() {
  is_installed "$1" || (install "$1") >&2
  # DeepSpeed looks for ninja on the PATH.
  export PATH=$venv/bin:$PATH
}

if [[ ${1:-} == test ]]; then
  shift
  set_up test
  cd "$root"
  # The suite runs on two workers, as most tests leave a core idle. The files keep their order: sorted by their
  # number of tests, the slow command-line ones would come last, with nothing to run beside them.
  [[ $# -gt 0 ]] || set -- -n 2 --dist loadfile --no-loadscope-reorder -m "not slow"
  exec "$python" -m pytest "$@"
fi

# Whether srun started this very command. A batch script has no step, and of `srun --pty bash` only one task is left.
is_slurm_task() {
  [[ -n ${SLURM_PTY_PORT:-} && (-t 0 || -t 2) ]] && return 1
  [[ -n ${SLURM_STEP_ID:-}${SLURM_STEP_NUM_NODES:-}${SLURM_STEP_NUM_TASKS:-} ]] ||
    ((${SLURM_NODEID:-0} + ${SLURM_LOCALID:-0} > 0))
}

# Under `srun --ntasks-per-node=1`, each node starts its own share of the ranks.
cluster=()
nodes=${SLURM_STEP_NUM_NODES:-${SLURM_NNODES:-${SLURM_JOB_NUM_NODES:-1}}}
alone=${RANK:+torchrun}
by_hand=
case ${1:-} in plan | simulate | export | help) alone=1 ;; esac
for argument in "$@"; do
  case $argument in
    -h | --help | --hydra-help | --version | -c | --cfg | --cfg=* | -i | --info | --info=* | -sc) alone=1 ;;
    -m | --multirun | launch.nodes=1) alone=1 ;;
    launch.node_rank=*) by_hand=1 ;;
  esac
done
if [[ -n $alone ]]; then
  nodes=1
elif is_slurm_task; then
  if ((${SLURM_STEP_NUM_TASKS:-${SLURM_NTASKS:-1}} > nodes || ${SLURM_LOCALID:-0} > 0)); then
    fail "srun started several tasks on a node, and each would start all of the node's ranks. Use \
srun --ntasks-per-node=1, with --cpus-per-task for the cores. If each task is a run of its own, add launch.nodes=1." 2
  fi
elif [[ $nodes -gt 1 && -z $by_hand ]]; then
  fail "this Slurm job has $nodes nodes, but only this one runs the command. Start it with \
srun --ntasks-per-node=1, or add launch.nodes=1 to train on this node alone." 2
fi
if [[ $nodes -gt 1 ]]; then
  hosts=${SLURM_STEP_NODELIST:-${SLURM_JOB_NODELIST:-${SLURM_NODELIST:-}}}
  host=${MASTER_ADDR:-$(sed -E 's/\[([0-9]+)[^]]*\]/\1/g; s/,.*//' <<<"$hosts")} # gpu[03-05,09],fat1 gives gpu03
  port=${MASTER_PORT:-$((20000 + ${SLURM_JOB_ID:-0} % 10000))}
  cluster=("launch.nodes=$nodes" "launch.node_rank=${SLURM_NODEID:-0}" "launch.address=$host:$port")
  echo "From Slurm: ${cluster[*]}" >&2
  if [[ ${1:-} == train || ${1:-} == check ]]; then
    cluster=("$1" "${cluster[@]}")
    shift
  fi
fi

set_up all
exec "$python" -m pipetrain ${cluster[@]+"${cluster[@]}"} "$@"
