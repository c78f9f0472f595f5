#!/usr/bin/env bash
# Give each peer its own virtual environment, under benchmarks/.peers or the directory given as the first argument.
# GPflow needs Python 3.11, and GPJax 1.5 needs 3.12. Set JAX=jax[cuda13] on a machine with a GPU.
set -euo pipefail
peers_directory=${1:-$(dirname "$0")/.peers}

create_environment() {
  "$2" -m venv "$peers_directory/$1"
  "$peers_directory/$1/bin/pip" install --quiet "${@:3}"
}

create_environment gpflow "${PYTHON311:-python3.11}" gpflow 'tensorflow==2.18.*' 'tf-keras==2.18.*' 'setuptools<80'
create_environment gpjax "${PYTHON312:-python3.12}" gpjax tinygp "${JAX:-jax}"
create_environment gpytorch "${PYTHON311:-python3.11}" torch==2.13.0 gpytorch botorch
create_environment gpboost "${PYTHON311:-python3.11}" gpboost
