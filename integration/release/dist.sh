#!/bin/sh
# Builds an archive of the static commands for each architecture, and their checksums.
#
#   dist.sh DIRECTORY [VERSION]
set -eu
out=${1:?usage: dist.sh DIRECTORY [VERSION]}
mkdir -p "$out"
out=$(cd "$out" && pwd)
cd "$(dirname "$0")/../.."
version=${2:-$(git describe --tags --always --dirty)}
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT

for arch in amd64 arm64; do
	name=goverbs-$version-linux-$arch
	mkdir -p "$stage/$name/bin"
	CGO_ENABLED=0 GOOS=linux GOARCH=$arch go build -trimpath -buildvcs=false \
		-ldflags "-X github.com/goverbs/goverbs/cmd/internal/cli.version=$version" -o "$stage/$name/bin/" ./cmd/...
	cp -R LICENSE README.md CHANGELOG.md CONTRIBUTING.md docs cmd/ibresolved/ibresolved.service "$stage/$name"
	tar -C "$stage" --sort=name --owner=0 --group=0 --numeric-owner -czf "$out/$name.tar.gz" "$name"
	echo "$out/$name.tar.gz"
done
cd "$out" && sha256sum "goverbs-$version"-linux-*.tar.gz >"goverbs-$version.sha256"
