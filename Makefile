# docs/testing.md describes these targets.

GOLANGCI_LINT := github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.15.0
MODULES := . $(shell find integration -name testdata -prune -o -name go.mod -exec dirname {} \;)

# Stamping fails where git does not trust the checkout, as when a container mounts it.
export GOFLAGS := $(shell go env GOFLAGS) -buildvcs=false

.PHONY: demo test lint bench dist

demo:
	CGO_ENABLED=0 go build -o build/ibpingpong ./cmd/ibpingpong
ifneq ($(wildcard /sys/class/infiniband/*),)
	build/ibpingpong --loopback -c
else
	@echo "This machine has no RDMA device, so the demo runs in a guest with a software one."
	@integration/setup.sh demo
	go run ./integration/cmd/rdmaguest -cpus 1 build/ibpingpong --loopback -c -e
endif

test:
	@integration/setup.sh test
	@go run ./integration/cmd/testall -race $(TESTFLAGS)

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
	done; exit $$status
