#!/usr/bin/env bash
# Installs those of the named Debian packages that are missing, where root or sudo allows.
# Fails if any is still missing, after saying how to install it.
set -u

command -v dpkg-query >/dev/null || {
  echo "This is not Debian or Ubuntu, so these packages are not checked: $*"
  exit 1
}

missing=()
for package in "$@"; do
  dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null | grep -qx installed || missing+=("$package")
done
((${#missing[@]})) || exit 0

echo "Installing system packages: ${missing[*]}"
as_root=()
if ((EUID != 0)); then
  as_root=(sudo)
  [[ -t 0 ]] || as_root+=(--non-interactive)
fi
apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120)

if "${as_root[@]}" true 2>/dev/null; then
  "${apt[@]}" update # One unreachable source fails it, and the others may be enough.
  "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >/dev/null && exit 0
fi
echo "Could not install them. To do so: sudo apt-get install ${missing[*]}" >&2
exit 1
