# Sourced by a script, to answer -h and --help with its opening comment before anything is set up.
if [[ ${1:-} == -h || ${1:-} == --help ]]; then
  sed -n '2,/^[^#]/s/^# \?//p' "$0"
  exit 0
fi
