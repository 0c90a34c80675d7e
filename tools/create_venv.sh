#!/usr/bin/env bash
# Usage: create_venv.sh PYTHON FOLDER
# Makes a virtual environment in which the native modules can be built.
set -eu
python=$1 venv=$2

fail() {
  echo "$*" >&2
  exit 1
}
can_build_modules() {
  "$python" -c 'import ensurepip, os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")' 2>/dev/null
}
has_cmake() {
  local version
  version=$(cmake --version 2>/dev/null | awk 'NR == 1 { print $3 }')
  [[ -n $version ]] && printf '%s\n' 3.22 "$version" | sort --version-sort --check=quiet
}

"$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
  fail "Fullbore needs Python 3.10 or newer. Name one, as in: make PYTHON=python3.12"
command -v "${CXX:-c++}" >/dev/null || fail "Fullbore needs a C++20 compiler: sudo apt-get install g++"
if ! can_build_modules; then
  name=$("$python" -c 'import sys; print("python%d.%d" % sys.version_info[:2])')
  "$(dirname "$0")/system_packages.sh" "$name-venv" "$name-dev" || true
  can_build_modules || fail "$python lacks its venv module or its headers ($name-venv, $name-dev)."
fi

[[ -x $venv/bin/pip ]] || "$python" -m venv "$venv"
tools=('scikit-build-core>=1.2')
has_cmake || tools+=(cmake)
command -v ninja >/dev/null || tools+=(ninja)
"$venv/bin/pip" install --quiet "${tools[@]}"
