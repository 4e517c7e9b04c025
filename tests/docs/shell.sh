# Sourced before each shell example.
set -aeo pipefail
trap 'env -0 > "$EXAMPLE_VARIABLES"' EXIT  # Export the variables to the page's next example.

curl() { command curl --fail-with-body --silent --show-error --noproxy '*' "$@"; }

deltamodels() {
  case $1 in
    # Minimal training. An example's own options override these, because the last value wins.
    train) command deltamodels train --epochs 1 --ntr 1 --effort 0.01 "${@:2}" ;;
    # Run the server in the background, as a user would in a second terminal.
    serve | demo)
      command deltamodels "$@" &
      curl --retry 120 --retry-delay 1 --retry-connrefused "http://127.0.0.1:$DELTAMODELS_PORT/health/live" ;;
    *) command deltamodels "$@" ;;
  esac
}
