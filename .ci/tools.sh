# shellcheck shell=bash
# How the parts install their tools.

# Installs those of these Debian packages that are missing.
debian() {
    local sudo=()
    ((EUID == 0)) || sudo=(sudo)
    if (($(dpkg --status "$@" 2>/dev/null | grep -c '^Status: install ok installed') < $#)); then
        "${sudo[@]}" apt-get update -qq
        "${sudo[@]}" apt-get install -y -qq --no-install-recommends "$@" >/dev/null
    fi
}

# Makes an environment of conda-forge's packages, unless it has the file named: conda FOLDER FILE SPEC...
conda() {
    [ -e "$1/$2" ] ||
        micromamba create --quiet --yes --no-pyc --prefix "$1" --channel conda-forge "${@:3}"
}
