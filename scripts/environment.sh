# Source with a directory and a requirement: creates that virtual environment, and activates it.
# It reinstalls only when pyproject.toml has changed.
if ! cmp -s pyproject.toml "$1/pyproject.toml"; then
    echo "setting up $1" >&2
    "${PYTHON:-python3}" -m venv "$1"
    "$1/bin/python" -m pip install --quiet --editable "$2" >&2
    cp pyproject.toml "$1/pyproject.toml"
fi
PATH="$PWD/$1/bin:$PATH"
