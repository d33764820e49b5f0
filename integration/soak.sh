#!/bin/sh
# Runs every test on every kernel and device, those of faults at length, and then fuzzes. An empty SEED means a fresh one.
#
#   soak.sh LENGTH SEED [TESTALL FLAG...]
set -eu
cd "$(dirname "$0")/.."
usage() {
	echo "soak: $1" >&2
	exit 2
}
[ $# -ge 2 ] || usage "usage: $0 LENGTH SEED [TESTALL FLAG...]"
length=$1 seed=${2:-$(($(od -An -N3 -tu4 /dev/urandom) + 1))}
shift 2

number=${length%[smh]}
case $number in
'' | 0* | *[!0-9]* | ???????* | "$length") usage "the length is '$length', but must be a whole number and a unit, such as 90s, 30m or 8h" ;;
esac
case $length in
*s) seconds=$number ;;
*m) seconds=$((number * 60)) ;;
*h) seconds=$((number * 3600)) ;;
esac
case $seed in
*[!0-9]*) usage "the seed is '$seed', but must be a number" ;;
esac

again="make soak SOAK=$length SEED=$seed"
echo "$again"
status=0
# Of 30 minutes, beyond the tests' usual time, the guests take 13, the linked pair 9, and fuzzing 7.
GOVERBS_SOAK=$length GOVERBS_SEED=$seed go run ./integration/cmd/testall -matrix -counts -race -jobs 2 "$@" || status=1
go run ./integration/cmd/fuzz -total "$(((seconds * 7 + 29) / 30))s" || status=1
[ $status = 0 ] && verdict=passed || verdict=FAILED
echo "The soak $verdict. The same seeds again: $again"
exit $status
