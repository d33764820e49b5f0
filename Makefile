# docs/contributing/testing.md describes these targets.

GOLANGCI_LINT := github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.15.0
MODULES := . $(shell find integration -name testdata -prune -o -name go.mod -exec dirname {} \;)

# Stamping fails where git does not trust the checkout, as when a container mounts it.
export GOFLAGS := $(shell go env GOFLAGS) -buildvcs=false
# The archives need -trimpath. If the tests have it too, they share what is compiled.
demo test test-all soak: GOFLAGS += -trimpath

SOAK := 30m
SEED :=

.PHONY: demo test test-all soak fuzz lint api bench dist

# Only a device that cannot be used sends the demo to the guest. One that fails in use fails the demo.
demo: export CGO_ENABLED := 0
demo:
	@integration/setup.sh build
	go build -o build/ ./cmd/ibpingpong ./integration/cmd/probe ./integration/cmd/rdmaguest
	@if flags=$$(build/probe); then \
		set -x; build/ibpingpong --loopback -c $$flags; \
	else \
		echo "So the demo runs in a guest, on a software device."; \
		integration/setup.sh demo && set -x && build/rdmaguest -cpus 1 build/ibpingpong --loopback -c -e; \
	fi

test:
	@integration/setup.sh test
	@go run ./integration/cmd/testall -short -kernel 6.12 -guest rxe,mlx5 $(TESTFLAGS)

test-all:
	@integration/setup.sh test
	@go run ./integration/cmd/testall -race -cover build/coverage.out $(TESTFLAGS)

soak:
	@integration/setup.sh test
	@integration/soak.sh "$(SOAK)" "$(SEED)" $(TESTFLAGS)

fuzz:
	go run ./integration/cmd/fuzz $(FUZZFLAGS)

bench:
	@integration/setup.sh test
	go run ./integration/cmd/bench

dist:
	@integration/release/dist.sh build/dist $(VERSION)

lint:
	@unformatted=$$(gofmt -l .) && [ -z "$$unformatted" ] || { echo "gofmt would change: $$unformatted"; exit 1; }
	@status=0; for module in $(MODULES); do \
		echo "lint $$module"; \
		(cd $$module && go vet ./...) || status=1; \
		(cd $$module && go run $(GOLANGCI_LINT) run --config "$(CURDIR)/.golangci.yml" ./...) || status=1; \
		for os in linux darwin; do \
			(cd $$module && export CGO_ENABLED=0 GOOS=$$os GOARCH=arm64 && go build -o /dev/null ./... && go vet ./...) || \
				{ echo "$$module fails for $$os/arm64"; status=1; }; \
		done; \
	done; go run ./integration/cmd/apicheck || status=1; exit $$status

api:
	go run ./integration/cmd/apicheck -record
