export CGO_ENABLED := 0
export BERTH_PEERS ?= /opt/berth-peers

.PHONY: build test test-cloud lint compat peers e2e machine bench dist push clean

build:
	go build -o bin/ ./cmd/...
	go build -C cmd/berth-cloud -o ../../bin/ .

test:
	go test ./...

# berth-cloud is a module of its own. Its lint does what vet would, without going through the SDKs again.
test-cloud:
	go test -C cmd/berth-cloud -vet=off .

# golangci-lint finds cached results by a package's content, but they name files
# by their full path. So checkouts cannot share a cache: one would be judged by
# the nolint comments of another, which may be gone.
lint:
	go vet -tags e2e ./...
	PATH="$(BERTH_PEERS)/bin:$$PATH" GOLANGCI_LINT_CACHE="$(CURDIR)/.cache/lint" golangci-lint run ./...
	cd cmd/berth-cloud && PATH="$(BERTH_PEERS)/bin:$$PATH" GOLANGCI_LINT_CACHE="$(CURDIR)/.cache/lint" golangci-lint run .

compat:
	go test ./test/compat

# Needs root, Debian or Ubuntu, and micromamba.
peers:
	scripts/install-peers

# Two packages at a time: each starts real clusters, and spends much of its time waiting.
e2e: peers
	go test -tags e2e -p 2 -count 1 -timeout 25m $$(go list -tags e2e ./test/e2e/... | grep -v '/machine$$') ./internal/node/firewall/nft

# Run nothing beside it: its guest is emulated, and needs the cores. It has no use for berth-cloud.
machine: peers
	scripts/build-guest
	WITH_CLOUD=no go test -tags e2e -count 1 -timeout 40m ./test/e2e/machine

# BENCH narrows it, as in: make bench BENCH=DurableClaims
bench: peers
	scripts/bench '$(BENCH)'

dist:
	scripts/dist

# As in: make push REPOSITORY=registry.example.com/berth
push:
	scripts/push

clean:
	rm -rf bin dist .cache
